//! The bounds and the ownership of memory, which all fabrics share.

use std::ops::Bound;
use std::sync::Arc;

use verbs_core::{Domain, ForeignMemory, Pages};

use crate::support::*;

fn domains(mock: &Mock) -> [Box<dyn Domain>; 3] {
    let context = ibverbs::Device::first_in(&mock.verbs()).unwrap().open().unwrap();
    [
        Box::new(ibverbs::ProtectionDomain::new(&context).unwrap()),
        Box::new(urma::Device::first_in(&mock.urma()).unwrap().open().unwrap()),
        Box::new(efa::Discovery::new().library(&mock.efa()).first().unwrap().open().unwrap()),
    ]
}

fn on_each_fabric(test: impl Fn(&dyn Domain)) {
    let mock = Mock::new();
    for domain in domains(&mock) {
        test(&*domain);
    }
}

fn pool(domain: &dyn Domain, count: usize) -> Pool {
    Pool::builder(count, SIZE).register(&[domain]).unwrap()
}

fn expose(domain: &dyn Domain) -> ExposedMemory {
    let pages = Pages::new(SIZE).unwrap();
    ExposedMemory::register(&[domain], pages, Access::REMOTE_READ_WRITE).unwrap()
}

#[track_caller]
fn is_out_of_range<T>(result: Result<T>) {
    assert_eq!(result.err().map(|error| error.kind()), Some(ErrorKind::OutOfRange));
}

#[test]
fn new_memory_is_zeroed_and_shares_no_page() {
    on_each_fabric(|domain| {
        let (first, second) = (expose(domain), expose(domain));
        assert_eq!([first.address() % 4096, second.address() % 4096], [0, 0]);
        assert_eq!(*first.revoke().unwrap(), [0; SIZE]);
        let mut buffer = pool(domain, 1).take().unwrap();
        buffer.set_len(SIZE).unwrap();
        assert_eq!((buffer.as_ptr().addr() % 4096, &*buffer), (0, &[0; SIZE][..]));
    });
}

#[test]
fn no_offset_or_length_reaches_beyond_its_memory() {
    on_each_fabric(|domain| {
        let memory = expose(domain);
        let part = memory.range(8..16).unwrap();
        part.write_at(6, b"in").unwrap();
        for offset in [7, 9, usize::MAX - 1, usize::MAX] {
            is_out_of_range(part.write_at(offset, b"xx"));
            is_out_of_range(part.read_at(offset, &mut [0; 2]));
        }

        let mut buffer = pool(domain, 2).take_copy(&[0; SIZE - 1]).unwrap();
        assert!(buffer.extend_from_slice(b"xx").is_err());
        assert!(buffer.set_len(SIZE + 1).is_err());
        assert!(buffer.set_len((1 << 32) + 1).is_err());
        let frozen = buffer.freeze().slice(8..16).unwrap();

        let (from, after, to) = (Bound::Included, Bound::Excluded, Bound::Included);
        for range in [
            (from(0), to(8)),
            (from(5), to(3)),
            (from(0), to(usize::MAX)),
            (after(usize::MAX), to(0)),
        ] {
            is_out_of_range(part.range(range));
            is_out_of_range(frozen.slice(range));
        }
    });
}

#[test]
fn a_size_that_overflows_is_refused() {
    on_each_fabric(|domain| {
        for (count, size) in [(usize::MAX, 2), (2, usize::MAX), (1 << 52, 4096), (1, 1 << 32)] {
            assert!(Pool::builder(count, size).register(&[domain]).is_err(), "{count} x {size}");
        }
    });
    for len in [0, usize::MAX, isize::MAX as usize] {
        assert!(Pages::new(len).is_err());
    }
}

#[test]
fn a_frozen_buffer_thaws_only_for_its_last_share() {
    on_each_fabric(|domain| {
        let pool = pool(domain, 1);
        let frozen = pool.take_copy(b"shared").unwrap().freeze();
        let part = frozen.slice(2..).unwrap();
        drop(frozen.try_into_buffer().unwrap_err());
        assert_eq!(pool.available(), 0);
        drop(pool);
        assert_eq!(*part.try_into_buffer().unwrap(), *b"shared");
    });
}

#[test]
fn a_range_keeps_its_memory_from_being_revoked() {
    on_each_fabric(|domain| {
        let memory = expose(domain);
        let range = memory.range(..1).unwrap();
        let pending = memory.revoke().unwrap_err();
        assert_eq!(pending.error().kind(), ErrorKind::Busy);
        range.write_at(0, b"!").unwrap();
        drop(range);
        assert_eq!(pending.retry().unwrap()[0], b'!');
    });
}

#[test]
fn nothing_writes_to_memory_that_is_read_only() {
    let mock = Mock::new();
    let context = ibverbs::Device::first_in(&mock.verbs()).unwrap().open().unwrap();
    let domain = ibverbs::ProtectionDomain::new(&context).unwrap();
    let cq = ibverbs::CompletionQueue::new(&context, 1024).unwrap();
    let mut qp = ibverbs::QueuePair::builder(&domain, &cq).build().unwrap();
    let register = |access| {
        let mut pages = Pages::new(SIZE).unwrap();
        // SAFETY: the owner has the pages, and never refers to their bytes.
        let foreign = unsafe { ForeignMemory::host(pages.as_mut_ptr(), SIZE, pages) };
        ExposedMemory::register(&[&domain], foreign.read_only(), access)
    };

    for access in [Access::REMOTE_WRITE, Access::LENDABLE] {
        assert!(register(access).unwrap_err().to_string().contains("read-only"));
    }
    let memory = register(Access::REMOTE_READ).unwrap();
    assert_eq!(memory.write_at(0, b"x").unwrap_err().kind(), ErrorKind::LocalAccess);
    let refused = qp.post_recv(memory.range(..).unwrap(), 0).unwrap_err();
    assert!(refused.to_string().contains("read-only"));
}

#[test]
fn memory_that_is_dropped_is_kept_if_deregistering_fails() {
    let mock = Mock::new();
    let calls = ["ibv_dereg_mr", "urma_unregister_seg", "fi_close"];
    for (domain, call) in domains(&mock).iter().zip(calls) {
        let (mut pages, witness) = (Pages::new(SIZE).unwrap(), Arc::new(()));
        let start = pages.as_mut_ptr();
        // SAFETY: the owner has the pages, and never refers to their bytes.
        let foreign = unsafe { ForeignMemory::host(start, SIZE, (pages, witness.clone())) };
        let memory = ExposedMemory::register(&[&**domain], foreign, Access::LOCAL).unwrap();
        mock.inject(Fault::fail_call(call));
        drop(memory);
        assert_eq!(Arc::strong_count(&witness), 2, "{call}");
    }
    mock.take_leaks();
}
