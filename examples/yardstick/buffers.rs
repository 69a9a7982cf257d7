//! The buffers that every loop posts and gets back.

use rdma_examples::Result;
use verbs_core::{Buffer, Pool};

use crate::{DEPTH, SIZE};

/// Each request's tag is its buffer's place here.
pub type Buffers = [Option<Buffer>; 2 * DEPTH];
type Tagged = (Buffer, u64);

pub fn fill(pool: &Pool) -> Result<Buffers> {
    let mut buffers = Buffers::default();
    for place in &mut buffers {
        *place = Some(pool.take_copy(&[0; SIZE])?);
    }
    Ok(buffers)
}

/// Takes two buffers for each message, and gives each with its tag.
#[inline(always)]
pub fn for_each_message(
    buffers: &mut Buffers,
    mut post: impl FnMut(Tagged, Tagged) -> Result,
) -> Result {
    let mut take = |tag: usize| {
        buffers[tag].take().map(|it| (it, tag as u64)).ok_or("a buffer did not come back")
    };
    for message in 0..DEPTH {
        post(take(2 * message)?, take(2 * message + 1)?)?;
    }
    Ok(())
}

/// Polls any fabric's queue until every buffer is back, and shows each completion on the way.
macro_rules! drain {
    ($cq:expr, $buffers:expr, |$completion:ident| $each:expr) => {
        let mut left = $buffers.len();
        while left > 0 {
            for completion in $cq.poll()? {
                completion.result()?;
                let $completion = &completion;
                $each;
                let place = completion.tag() as usize % $buffers.len();
                $buffers[place] = completion.into_buffer();
                left -= 1;
            }
        }
    };
}
pub(crate) use drain;
