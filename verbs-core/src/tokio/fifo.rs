//! A queue of large values that costs one comparison at each end.

use std::ptr::NonNull;
use std::{iter, mem};

/// First in, first out. A `VecDeque` spends four times as much on wrapping its indices.
///
/// The values are `head..tail`, within the spare capacity of `storage`, which stops at `end`. They move
/// back to its start when they reach that.
pub(super) struct Fifo<T> {
    head: NonNull<T>,
    tail: NonNull<T>,
    end: NonNull<T>,
    storage: Vec<T>,
}

// SAFETY: it owns its values, and the pointers lead only to those.
unsafe impl<T: Send> Send for Fifo<T> {}

impl<T> Fifo<T> {
    pub fn with_capacity(capacity: usize) -> Self {
        const { assert!(size_of::<T>() != 0) };
        let mut storage = Vec::with_capacity(capacity);
        let start = Self::start(&mut storage);
        // SAFETY: the allocation has room for that many.
        Self { head: start, tail: start, end: unsafe { start.add(storage.capacity()) }, storage }
    }

    #[inline(always)]
    fn start(storage: &mut Vec<T>) -> NonNull<T> {
        // SAFETY: a `Vec`'s pointer is never null.
        unsafe { NonNull::new_unchecked(storage.as_mut_ptr()) }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    pub fn len(&self) -> usize {
        // SAFETY: both are within the storage, and `head` never passes `tail`.
        unsafe { self.tail.offset_from_unsigned(self.head) }
    }

    /// Whether `push` can do without a call.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.tail != self.end
    }

    /// Starts an empty queue at the front again, which spares it a move later.
    #[inline(always)]
    pub fn rewind(&mut self) {
        if self.is_empty() {
            self.head = Self::start(&mut self.storage);
            self.tail = self.head;
        }
    }

    #[inline(always)]
    pub fn push(&mut self, value: T) {
        if !self.has_room() {
            self.make_room();
        }
        let place = self.tail;
        // SAFETY: `place` is before `end`, and holds no value.
        unsafe {
            self.tail = place.add(1);
            place.write(value);
        }
    }

    /// Leaves at least half of the storage free, so a value is moved once on average.
    #[cold]
    #[inline(never)]
    fn make_room(&mut self) {
        let (values, len) = (self.head, self.len());
        self.head = self.tail;
        let _emptied = (2 * len >= self.storage.capacity())
            .then(|| mem::replace(self, Self::with_capacity((4 * len).max(4))));
        self.rewind();
        // SAFETY: `values` has `len` that no queue owns now, in storage that lives until the end of this
        // function. This queue is empty, and has room for more than that.
        unsafe {
            values.copy_to(self.head, len);
            self.tail = self.head.add(len);
        }
    }

    #[inline(always)]
    pub fn front(&self) -> Option<&T> {
        if self.is_empty() {
            return None;
        }
        // SAFETY: `head` holds a value.
        Some(unsafe { self.head.as_ref() })
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<T> {
        if self.is_empty() {
            return None;
        }
        let place = self.head;
        // SAFETY: `place` holds a value, which is no longer the queue's once `head` has passed it.
        unsafe {
            self.head = place.add(1);
            Some(place.read())
        }
    }

    /// Takes back the value that was pushed last.
    pub fn unpush(&mut self) -> Option<T> {
        // SAFETY: the place before `tail` holds a value unless the queue is empty, and is free afterwards.
        (!self.is_empty()).then(|| unsafe {
            self.tail = self.tail.sub(1);
            self.tail.read()
        })
    }

    /// Puts a value back at the front.
    pub fn unpop(&mut self, value: T) {
        if self.head == Self::start(&mut self.storage) {
            let rest = self.take_all();
            self.rewind();
            return iter::once(value).chain(rest).for_each(|value| self.push(value));
        }
        // SAFETY: `head` is past the start, and the places before it hold no value.
        unsafe {
            self.head = self.head.sub(1);
            self.head.write(value);
        }
    }

    pub fn take_all(&mut self) -> Vec<T> {
        iter::from_fn(|| self.pop()).collect()
    }
}

impl<T> Drop for Fifo<T> {
    fn drop(&mut self) {
        while self.pop().is_some() {}
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::rc::Rc;

    use proptest::prelude::*;

    use super::Fifo;

    proptest! {
        #[test]
        fn it_behaves_as_a_deque_and_drops_each_value_once(
            steps in prop::collection::vec(0..10, 0..400),
        ) {
            let (mut fifo, mut model, alive) = (Fifo::with_capacity(0), VecDeque::new(), Rc::new(()));
            for (number, step) in steps.into_iter().enumerate() {
                match step {
                    0..4 => {
                        fifo.push((number, alive.clone()));
                        model.push_back(number);
                    }
                    4..7 => prop_assert_eq!(fifo.pop().map(|it| it.0), model.pop_front()),
                    7 => prop_assert_eq!(fifo.unpush().map(|it| it.0), model.pop_back()),
                    8 => {
                        fifo.unpop((number, alive.clone()));
                        model.push_front(number);
                    }
                    _ => fifo.rewind(),
                }
                prop_assert_eq!(fifo.front().map(|it| &it.0), model.front());
                prop_assert_eq!((fifo.len(), Rc::strong_count(&alive) - 1), (model.len(), model.len()));
            }
            drop(fifo);
            prop_assert_eq!(Rc::strong_count(&alive), 1);
        }
    }

    #[test]
    fn a_steady_flow_does_not_grow_it() {
        let mut fifo = Fifo::with_capacity(0);
        (0..10).for_each(|value| fifo.push(value));
        for value in 10..10_000 {
            fifo.push(value);
            assert_eq!(fifo.pop(), Some(value - 10));
        }
        assert!(fifo.storage.capacity() <= 44);
    }
}
