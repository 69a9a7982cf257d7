//! Devices, contexts and their events.

use std::ffi::{c_char, c_int, c_void};

use crate::*;

records! {
    struct urma_init_attr_t: size 16, align 8 {
        0 => token: u64,
        8 => uasid: u32,
    }
    union urma_eid_t: size 16, align 8 {
        0 => raw: [u8; 16],
        0 => in4: urma_eid_in4,
        0 => in6: urma_eid_in6,
    }
    struct urma_eid_in4: size 16, align 8, in urma_eid_t at 0 as "in4." {
        0 => reserved: u64,
        8 => prefix: u32,
        12 => addr: u32,
    }
    struct urma_eid_in6: size 16, align 8, in urma_eid_t at 0 as "in6." {
        0 => subnet_prefix: u64,
        8 => interface_id: u64,
    }
    struct urma_ref_t: size 8, align 8 {
        0 => atomic_cnt: u64,
    }
    struct urma_port_attr_t: size 20, align 4 {
        0 => max_mtu: urma_mtu_t,
        4 => state: urma_port_state_t,
        8 => active_width: urma_link_width_t,
        12 => active_speed: urma_speed_t,
        16 => active_mtu: urma_mtu_t,
    }
    struct urma_sl_info: size 8, align 4, named "struct urma_sl_info" {
        0 => SL: u32,
        4 => tp_type: urma_tp_type_en,
    }
    struct urma_device_cap_t: size 304, align 8 {
        0 => feature: urma_device_feature_t,
        4 => max_jfc: u32,
        8 => max_jfs: u32,
        12 => max_jfr: u32,
        16 => max_jetty: u32,
        20 => max_jetty_grp: u32,
        24 => max_jetty_in_jetty_grp: u32,
        28 => max_jfc_depth: u32,
        32 => max_jfs_depth: u32,
        36 => max_jfr_depth: u32,
        40 => max_jfs_inline_len: u32,
        44 => max_jfs_sge: u32,
        48 => max_jfs_rsge: u32,
        52 => max_jfr_sge: u32,
        56 => max_msg_size: u64,
        64 => max_read_size: u32,
        68 => max_write_size: u32,
        72 => max_cas_size: u32,
        76 => max_swap_size: u32,
        80 => max_fetch_and_add_size: u32,
        84 => max_fetch_and_sub_size: u32,
        88 => max_fetch_and_and_size: u32,
        92 => max_fetch_and_or_size: u32,
        96 => max_fetch_and_xor_size: u32,
        100 => atomic_feat: urma_atomic_feature_t,
        104 => trans_mode: u16,
        106 => reserved: u16,
        108 => congestion_ctrl_alg: u16,
        112 => ceq_cnt: u32,
        116 => max_tp_in_tpg: u32,
        120 => max_eid_cnt: u32,
        128 => page_size_cap: u64,
        136 => max_oor_cnt: u32,
        140 => mn: u32,
        144 => max_netaddr_cnt: u32,
        148 => rm_order_cap: urma_order_type_cap_t,
        152 => rc_order_cap: urma_order_type_cap_t,
        156 => rm_tp_cap: urma_tp_type_cap_t,
        160 => rc_tp_cap: urma_tp_type_cap_t,
        164 => um_tp_cap: urma_tp_type_cap_t,
        168 => tp_feature: urma_tp_feature_t,
        172 => priority_info: [urma_sl_info; 16],
    }
    struct urma_guid_t: size 16, align 1, packed 1 {
        0 => raw: [u8; 16],
    }
    struct urma_device_attr_t: size 496, align 8 {
        0 => guid: urma_guid_t,
        16 => dev_cap: urma_device_cap_t,
        320 => port_cnt: u8,
        324 => port_attr: [urma_port_attr_t; 8],
        484 => reserved_jetty_id_min: u32,
        488 => reserved_jetty_id_max: u32,
    }
    struct urma_device_t: size 4184, align 8 {
        0 => name: [c_char; 64],
        64 => path: [c_char; 4096],
        4160 => type_: urma_transport_type_t,
        4168 => ops: *mut urma_provider_ops,
        4176 => sysfs_dev: *mut urma_sysfs_dev,
    }
    struct urma_context_t: size 104 | 112, align 8 {
        0 => dev: *mut urma_device_t,
        8 => ops: *mut urma_ops,
        16 => dev_fd: c_int,
        20 => async_fd: c_int,
        24 => mutex: pthread_mutex_t,
        64 | 72 => eid: urma_eid_t,
        80 | 88 => eid_index: u32,
        84 | 92 => uasid: u32,
        88 | 96 => ref_: urma_ref_t,
        96 | 104 => aggr_mode: urma_context_aggr_mode_t,
    }
    struct urma_eid_info_t: size 24, align 8 {
        0 => eid: urma_eid_t,
        16 => eid_index: u32,
    }
    struct urma_user_ctl_in_t: size 16, align 8 {
        0 => addr: u64,
        8 => len: u32,
        12 => opcode: u32,
    }
    struct urma_user_ctl_out_t: size 16, align 8 {
        0 => addr: u64,
        8 => len: u32,
        12 => reserved: u32,
    }
    struct urma_async_event_t: size 32, align 8 {
        0 => urma_ctx: *const urma_context_t,
        8 => element: urma_async_event_element,
        16 => event_type: urma_async_event_type_t,
        24 => priv_: *mut c_void,
    }
    union urma_async_event_element: size 8, align 8, in urma_async_event_t at 8 as "element." {
        0 => jfc: *mut urma_jfc_t,
        0 => jfs: *mut urma_jfs_t,
        0 => jfr: *mut urma_jfr_t,
        0 => jetty: *mut urma_jetty_t,
        0 => jetty_grp: *mut urma_jetty_grp_t,
        0 => port_id: u32,
        0 => eid_idx: u32,
    }
}
