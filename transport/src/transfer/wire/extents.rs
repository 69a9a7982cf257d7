//! From an offset in a segment to one in its arena.

/// Ranges of an arena, laid end to end. Their lengths must not overflow when added.
pub(in crate::transfer) struct Extents {
    /// Each one's end in the segment, and its end in the arena.
    ends: Vec<(u64, u64)>,
}

impl Extents {
    /// From offsets and lengths. Neighbours are joined.
    pub fn new(extents: impl IntoIterator<Item = (u64, u64)>) -> Self {
        let (mut ends, mut total) = (Vec::<(u64, u64)>::new(), 0);
        for (offset, len) in extents {
            total += len;
            ends.pop_if(|(_, end)| *end == offset);
            ends.push((total, offset + len));
        }
        Self { ends }
    }

    pub fn len(&self) -> u64 {
        self.ends.last().map_or(0, |(total, _)| *total)
    }

    /// Where `offset` is in the arena, and how many bytes follow it there.
    pub fn locate(&self, offset: u64) -> Option<(u64, u64)> {
        let (end, in_arena) =
            self.ends.get(self.ends.partition_point(|(end, _)| *end <= offset))?;
        Some((in_arena - (end - offset), end - offset))
    }
}
