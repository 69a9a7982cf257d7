//! What the mock's libfabric does for C programs, beyond what the safe API uses.

// Each block is a C call on objects that `Raw` keeps open.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::ffi::c_int;
use std::ptr::{null, null_mut};

use efa::sys::*;
use rdma_mock::{Fault, Status};

use crate::raw::{Raw, close, made};
use crate::support::Provider::{Direct, Efa};
use crate::support::{Mock, Network};

fn failure(raw: &Raw) -> c_int {
    let mut entry = fi_cq_err_entry::default();
    assert_eq!(unsafe { fi_cq_readerr(raw.cq, &mut entry, 0) }, 1);
    entry.err
}

#[test]
fn a_message_can_be_peeked_at_claimed_and_discarded() {
    let network = Network::new(Efa);
    let raw = Raw::new(&network);
    let receive = |tag, flags| {
        let (msg_iov, desc) = (&iovec { iov_base: raw.at(64), iov_len: 64 }, &mut raw.descriptor());
        let (addr, context) = (FI_ADDR_UNSPEC, raw.context(usize::from(flags & FI_CLAIM != 0)));
        let message =
            fi_msg_tagged { msg_iov, desc, iov_count: 1, addr, tag, ignore: 0, context, data: 0 };
        assert_eq!(unsafe { fi_trecvmsg(raw.ep, &message, flags) }, 0);
        raw.read().map(|entry| entry.len).map_err(|_| failure(&raw))
    };
    for (tag, text) in [(1, "one"), (2, "two!"), (3, "three")] {
        assert_eq!(
            unsafe { fi_tinject(raw.ep, text.as_ptr().cast(), text.len(), raw.peer, tag) },
            0
        );
    }
    assert_eq!([1, 1, 4].map(|tag| receive(tag, FI_PEEK)), [Ok(3), Ok(3), Err(FI_ENOMSG)]);
    assert_eq!([FI_PEEK | FI_DISCARD, FI_PEEK].map(|it| receive(1, it)), [Ok(3), Err(FI_ENOMSG)]);
    assert_eq!([FI_PEEK | FI_CLAIM, FI_PEEK].map(|it| receive(2, it)), [Ok(4), Err(FI_ENOMSG)]);
    assert_eq!(receive(2, FI_CLAIM), Ok(4));
    assert_eq!([FI_PEEK | FI_CLAIM, FI_CLAIM | FI_DISCARD].map(|it| receive(3, it)), [Ok(5); 2]);
    assert_eq!(unsafe { raw.at(64).cast::<[u8; 5]>().read() }, *b"two!\0");
}

#[test]
fn one_buffer_takes_messages_until_too_little_is_left() {
    let network = Network::new(Efa);
    let raw = Raw::with(&network, |_, endpoint| unsafe {
        let least = std::ptr::from_ref(&4usize).cast();
        assert_eq!(fi_setopt(endpoint.cast(), FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, least, 8), 0);
    });
    for (index, offset) in [64, 128].into_iter().enumerate() {
        let (msg_iov, desc) =
            (&iovec { iov_base: raw.at(offset), iov_len: 10 }, &mut raw.descriptor());
        let (addr, context) = (FI_ADDR_UNSPEC, raw.context(index));
        let message = fi_msg { msg_iov, desc, iov_count: 1, addr, context, data: 0 };
        assert_eq!(unsafe { fi_recvmsg(raw.ep, &message, FI_MULTI_RECV) }, 0);
    }
    for (text, offset, is_last) in [("abc", 64, false), ("defg", 67, true), ("h", 128, false)] {
        assert_eq!(unsafe { fi_inject(raw.ep, text.as_ptr().cast(), text.len(), raw.peer) }, 0);
        let fi_cq_data_entry { buf, len, flags, .. } = raw.read().unwrap();
        assert_eq!((buf, len, flags & FI_MULTI_RECV != 0), (raw.at(offset), text.len(), is_last));
    }
    assert_eq!(unsafe { raw.at(64).cast::<[u8; 7]>().read() }, *b"abcdefg");
    assert_eq!(unsafe { fi_cancel(raw.ep.cast(), raw.context(1)) }, 0);
    assert_eq!(failure(&raw), FI_ECANCELED);
}

#[test]
fn a_counter_counts_requests_that_have_no_completion() {
    let network = Network::new(Efa);
    let mut counter = null_mut();
    let mut raw = Raw::with(&network, |domain, endpoint| unsafe {
        let mut waits =
            fi_cntr_attr { wait_obj: fi_wait_obj::FI_WAIT_UNSPEC, ..Default::default() };
        counter = made(|it| fi_cntr_open(domain, &mut waits, it, null_mut()));
        assert_eq!(fi_ep_bind(endpoint, counter.cast(), FI_SEND), 0);
    });
    unsafe {
        assert_eq!(fi_cntr_set(counter, 10), 0);
        network.mock().inject(Fault::complete_send(Status::RetryExceeded).nth(3));
        (0..3).for_each(|_| assert_eq!(fi_inject(raw.ep, raw.at(0), 1, raw.peer), 0));
        raw.receive(raw.context(0));
        assert_eq!([12, 13].map(|total| fi_cntr_wait(counter, total, 0)), [0, -FI_ETIMEDOUT]);
        close(&mut raw.ep);
        assert_eq!((fi_cntr_read(counter), fi_cntr_readerr(counter)), (12, 1));
    }
    close(&mut counter);
}

#[test]
fn only_a_target_of_rma_must_accept_the_providers_keys() {
    let network = Network::new(Efa);
    let library = network.mock().efa();
    let statuses = [FI_TAGGED, FI_RMA].map(|caps| unsafe {
        let (hints, mut found) = (library.fi_allocinfo(), null_mut());
        (*hints).caps = caps;
        let status = library.fi_getinfo(FI_VERSION(1, 17), null(), null(), 0, hints, &mut found);
        [hints, found].into_iter().for_each(|info| library.fi_freeinfo(info));
        status
    });
    assert_eq!(statuses, [0, -FI_ENODATA]);
}

#[test]
fn cq_data_is_cut_to_32_bits() {
    let network = Network::new(Direct);
    let raw = Raw::new(&network);
    raw.receive(raw.context(0));
    assert_eq!(unsafe { fi_injectdata(raw.ep, raw.at(0), 1, 0x1_0000_0002, raw.peer) }, 0);
    assert_eq!(raw.read().unwrap().data, 2);
    assert_eq!(raw.read().unwrap_err(), FI_EAGAIN);
}

#[test]
fn an_error_entry_is_as_long_as_the_api_version_says() {
    let network = Network::new(Direct);
    let raw = Raw::new(&network);
    raw.write(raw.at(64), 0xbad);
    let mut entry = fi_cq_err_entry { src_addr: 0x5a5a, ..Default::default() };
    assert_eq!(unsafe { fi_cq_readerr(raw.cq, &mut entry, 0) }, 1);
    let expected = (FI_EINVAL, efa_errno::REMOTE_BAD_ADDRESS, 0x5a5a);
    assert_eq!((entry.err, entry.prov_errno, entry.src_addr), expected);
}

#[test]
fn older_releases_let_peers_write_to_a_region_for_sending() {
    for (minor, expected) in [(4, Ok(())), (5, Err(FI_EAVAIL))] {
        let network = Network::on(Direct, Mock::builder().libfabric_release(2, minor));
        let (mut bytes, raw) = ([0u8; 8], Raw::new(&network));
        let start = bytes.as_mut_ptr().cast();
        let mut region =
            made(|it| unsafe { fi_mr_reg(raw.domain, start, 8, FI_SEND, 0, 0, 0, it, null_mut()) });
        raw.write(start, unsafe { fi_mr_key(region) });
        assert_eq!(raw.read().map(drop), expected);
        close(&mut region);
    }
}

#[test]
fn an_error_entry_may_be_used_again() {
    let network = Network::new(Direct);
    let (raw, mut entry) = (Raw::new(&network), fi_cq_err_entry::default());
    for _ in 0..2 {
        raw.write(raw.at(64), 0xbad);
        assert_eq!(unsafe { fi_cq_readerr(raw.cq, &mut entry, 0) }, 1);
        let words = unsafe { std::ffi::CStr::from_ptr(entry.err_data.cast()) };
        assert_eq!(words, c"the peer refused the key or the address");
    }
}
