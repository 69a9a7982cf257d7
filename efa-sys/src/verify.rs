//! Compares the bindings with the installed headers and library.
//!
//! What later releases added is compared too when the headers have it: set `LIBFABRIC_INCLUDE_PATH`
//! to the folders of a source tree, 2.6 or later, that hold `rdma/` and `fi_ext_efa.h`.

// The tests hand C only objects whose operations are spies, and addresses that nothing follows.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};

use rdma_sys_support::assert_same;
use rdma_sys_support::probe::{Headers, Spy};

use crate::generated::{constants::CONSTANTS, layouts::RECORDS};
use crate::*;

const HEADERS: [&str; 13] = [
    "rdma/fabric.h",
    "rdma/fi_atomic.h",
    "rdma/fi_cm.h",
    "rdma/fi_collective.h",
    "rdma/fi_domain.h",
    "rdma/fi_endpoint.h",
    "rdma/fi_errno.h",
    "rdma/fi_ext.h",
    "rdma/fi_rma.h",
    "rdma/fi_tagged.h",
    "rdma/fi_trigger.h",
    "rdma/providers/fi_log.h",
    "rdma/providers/fi_prov.h",
];

fn headers() -> Headers {
    Headers::installed(&["libfabric"], &HEADERS)
}

macro_rules! named {
    ($($name:ident)*) => { [$((stringify!($name), $name as i128)),*] };
}

#[test]
fn layouts_and_constants_match() {
    let by_hand = named!(FI_ADDR_UNSPEC FI_ADDR_NOTAVAIL FI_KEY_NOTAVAIL FI_SHARED_CONTEXT);
    assert_eq!(headers().differences(RECORDS, &[CONSTANTS, &by_hand].concat()), [""; 0]);
}

#[test]
fn grown_records_start_as_the_installed_ones() {
    for record in grown::RECORDS {
        let installed = headers().evaluate([format!("sizeof({})", record.c_type)])[0] as usize;
        assert!(installed <= record.size, "{}", record.c_type);
        let fields = record.fields.iter().filter(|(_, offset)| *offset < installed);
        let (names, offsets): (Vec<_>, Vec<_>) = fields
            .map(|(name, offset)| (format!("offsetof({}, {name})", record.c_type), *offset as u64))
            .unzip();
        assert_eq!(headers().evaluate(names), offsets, "{}", record.c_type);
    }
}

#[test]
#[ignore = "needs LIBFABRIC_INCLUDE_PATH"]
fn later_additions_match() {
    let path = std::env::var_os("LIBFABRIC_INCLUDE_PATH").expect("LIBFABRIC_INCLUDE_PATH");
    let names = [&HEADERS[..], &["fi_ext_efa.h"]].concat();
    let mut records = [grown::RECORDS, recent::RECORDS, efa::RECORDS].concat();
    // No public header has it.
    records.retain(|record| record.c_type != "struct efa_ep_addr");
    let constants = named!(
        FI_RESCAN FI_MR_DMABUF FI_MR_SINGLE_USE FI_FIREWALL_ADDR FI_TAGGED_DIRECTED_RECV
        FI_TAGGED_MULTI_RECV FI_EXACT_DIRECTED_RECV FI_AUTH_KEY FI_AV_AUTH_KEY FI_ENOMR
        FI_EFIREWALLADDR FI_EPROTO FI_OPT_CUDA_API_PERMITTED FI_OPT_SHARED_MEMORY_PERMITTED
        FI_OPT_MAX_MSG_SIZE FI_OPT_MAX_TAGGED_SIZE FI_OPT_MAX_RMA_SIZE FI_OPT_MAX_ATOMIC_SIZE
        FI_OPT_INJECT_MSG_SIZE FI_OPT_INJECT_TAGGED_SIZE FI_OPT_INJECT_RMA_SIZE
        FI_OPT_INJECT_ATOMIC_SIZE FI_OPT_FIREWALL_ADDR FI_GET_FD FI_OPT_EFA_EMULATED_READ
        FI_OPT_EFA_EMULATED_WRITE FI_OPT_EFA_EMULATED_ATOMICS FI_OPT_EFA_USE_DEVICE_RDMA
        FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES
        FI_OPT_EFA_HOMOGENEOUS_PEERS FI_OPT_EFA_USE_UNSOLICITED_WRITE_RECV FI_EFA_WR_HIGH_PPS
        FI_EFA_MR_ATTR_RECV_IC_ID FI_EFA_MR_ATTR_RDMA_READ_IC_ID FI_EFA_MR_ATTR_RDMA_RECV_IC_ID
        FI_EFA_CQ_INIT_FLAGS_EXT_MEM_DMABUF
    );
    let headers = Headers::in_folders(std::env::split_paths(&path), &names);
    let mut differences = headers.differences(&records, &constants);
    // The library allocates these two, and releases keep appending to them.
    let open_ended = ["sizeof(struct fi_domain_attr)", "sizeof(struct fi_efa_ops_gda)"];
    differences.retain(|line| !open_ended.iter().any(|size| line.starts_with(size)));
    assert_eq!(differences, [""; 0]);
}

#[test]
fn installed_library_has_every_function_of_its_release() {
    let table = format!("{:#?}", Library::load().unwrap().functions());
    let mut missing = table.lines().filter(|line| line.ends_with("None,"));
    assert!(missing.all(|line| line.contains("fi_fabric2")), "{table}");
}

/// An object of every class at once: each of its words points to a table of spies.
pub(crate) struct Fake {
    pub spy: Spy,
    pub has_short_tables: bool,
    tables: Box<[[usize; 16]; 11]>,
    object: Box<[usize; 11]>,
}

/// The object, and then a different number each time.
pub(crate) struct Arguments(usize, usize);

impl Arguments {
    /// `T` must be an integer or a pointer.
    pub unsafe fn take<T>(&mut self) -> T {
        self.1 += 1;
        unsafe { std::mem::transmute_copy(&if self.1 == 1 { self.0 } else { self.1 << 8 }) }
    }
}

impl Fake {
    fn new(names: &[&str]) -> Self {
        let spy = headers().spy(names, &[], "");
        let mut tables = Box::new([[0; 16]; 11]);
        unsafe { spy.fill(&mut *tables) };
        let object = Box::new(tables.each_ref().map(|table| table.as_ptr().expose_provenance()));
        Self { spy, has_short_tables: false, tables, object }
    }

    fn object<T>(&self) -> *mut T {
        self.object.as_ptr().cast_mut().cast()
    }

    pub fn arguments(&self) -> Arguments {
        Arguments(self.object.as_ptr().expose_provenance(), 0)
    }
}

/// Runs `calls` on whole tables, and on those of a provider that predates every late slot.
pub(crate) fn compare(names: &[&str], calls: impl Fn(&Fake)) {
    let mut fake = Fake::new(names);
    fake.spy.set_result(0x1234);
    calls(&fake);
    fake.tables.iter_mut().for_each(|table| table[0] = 0);
    fake.has_short_tables = true;
    calls(&fake);
}

#[test]
fn forwarding_functions_match() {
    inline::collective::compare_forwards();
    inline::objects::compare_forwards();
    inline::queues::compare_forwards();
    inline::transfer::compare_forwards();
}

#[test]
fn choosing_and_computing_functions_match() {
    let names = "fi_domain2 fi_endpoint2 fi_barrier2 fi_mc_addr fi_mr_desc fi_mr_key \
        fi_tc_dscp_set fi_tc_dscp_get fi_rx_addr fi_join_collective";
    compare(&names.split(' ').collect::<Vec<_>>(), |fake| unsafe {
        let spy = &fake.spy;
        for flags in [0, 5] {
            let count = if flags == 0 { 3 } else { 4 };
            assert_same!(spy, fi_domain2(fake.object(), null_mut(), null_mut(), flags, null_mut()), compare count + 1, fi_domain2);
            assert_same!(spy, fi_endpoint2(fake.object(), null_mut(), null_mut(), flags, null_mut()), compare count + 1, fi_endpoint2);
            assert_same!(spy, fi_barrier2(fake.object(), 7, flags, null_mut()), compare count, fi_barrier2);
        }
        assert_same!(spy, fi_join_collective(fake.object(), 7, null(), 0, null_mut(), null_mut()), compare 1, fi_join_collective);
        assert_same!(spy, fi_mc_addr(fake.object()));
        assert_same!(spy, fi_mr_desc(fake.object()));
        assert_same!(spy, fi_mr_key(fake.object()));
        assert_same!(spy, fi_tc_dscp_set(46));
        assert_same!(spy, fi_tc_dscp_get(fi_tc_dscp_set(46)));
        assert_same!(spy, fi_tc_dscp_get(46));
        assert_same!(spy, fi_rx_addr(9, 3, 4));
    });
}

thread_local! {
    /// Commands' arguments live on their caller's stack, so a spy cannot compare them.
    static CONTROLLED: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

unsafe extern "C" fn control(_: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    let seen = unsafe {
        match command {
            FI_ALIAS => format!("{}", (*argument.cast::<fi_alias>()).flags),
            FI_GET_VAL | FI_SET_VAL => format!("{:?}", *argument.cast::<fi_fid_var>()),
            FI_EXPORT_FID => format!("{:?}", *argument.cast::<fi_fid_export>()),
            FI_GET_RAW_MR => format!("{:?}", *argument.cast::<fi_mr_raw_attr>()),
            FI_MAP_RAW_MR => format!("{:?}", *argument.cast::<fi_mr_map_raw>()),
            FI_UNMAP_KEY => format!("{}", *argument.cast::<u64>()),
            _ => {
                let modify = argument.cast::<fi_mr_modify>();
                format!("{:?}", ((*modify).flags, (*modify).attr.mr_iov, (*modify).attr.iov_count))
            }
        }
    };
    CONTROLLED.with_borrow_mut(|all| all.push(format!("{command} {seen}")));
    -FI_EIO
}

#[test]
fn control_commands_match() {
    let names = "fi_alias fi_ep_alias fi_get_val fi_set_val fi_export_fid fi_mr_raw_attr \
        fi_mr_map_raw fi_mr_unmap_key fi_mr_refresh";
    let names: Vec<_> = names.split(' ').collect();
    let spy = headers().spy(&names, &[], "");
    let mut table = fi_ops { control: Some(control), ..Default::default() };
    let mut object = fid { ops: &mut table, ..Default::default() };
    let object = &raw mut object;
    let at = |n: usize| std::ptr::without_provenance_mut::<u8>(n << 8);
    unsafe {
        assert_same!(spy, fi_alias(object, at(1).cast(), 2));
        assert_same!(spy, fi_ep_alias(object.cast(), at(1).cast(), 2));
        assert_same!(spy, fi_get_val(object, 1, at(2).cast()));
        assert_same!(spy, fi_set_val(object, 1, at(2).cast()));
        assert_same!(spy, fi_export_fid(object, 1, at(2).cast(), at(3).cast()));
        assert_same!(spy, fi_mr_raw_attr(object.cast(), at(1).cast(), at(2), at(3).cast(), 4));
        assert_same!(spy, fi_mr_map_raw(object.cast(), 1, at(2), 3, at(4).cast(), 5));
        assert_same!(spy, fi_mr_unmap_key(object.cast(), 1));
        assert_same!(spy, fi_mr_refresh(object.cast(), at(1).cast_const().cast(), 2, 3));
    }
    let seen = CONTROLLED.take();
    assert_eq!(seen.len(), 2 * names.len());
    seen.chunks(2).for_each(|pair| assert_eq!(pair[0], pair[1]));
}
