//! The C records that programs hold, and the way from their addresses back to a manager.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, Weak};

use super::{Key, Manager, lock};

/// Calls are rare enough for a shared map, which lets a wild pointer be refused unread.
static OWNERS: Mutex<BTreeMap<usize, (Weak<Manager>, Key)>> = Mutex::new(BTreeMap::new());

/// A record at a fixed address. The program may read and write it, so no reference to it is kept.
pub(super) struct Handle<T>(NonNull<T>);

// SAFETY: the records are plain data, which C programs pass between threads.
unsafe impl<T> Send for Handle<T> {}

impl<T> Handle<T> {
    pub fn new(record: T, owner: &Weak<Manager>, key: Key) -> Self {
        let pointer = NonNull::from(Box::leak(Box::new(record)));
        lock(&OWNERS).insert(pointer.addr().get(), (owner.clone(), key));
        Self(pointer)
    }

    pub fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        lock(&OWNERS).remove(&self.0.addr().get());
        // SAFETY: `new` leaked this box.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// The manager that gave out `record`, and its key there. The object may have been destroyed since.
pub(super) fn owner<T>(record: *mut T) -> Option<(Arc<Manager>, Key)> {
    let (manager, key) = lock(&OWNERS).get(&record.addr())?.clone();
    Some((manager.upgrade()?, key))
}
