//! Jetties, their groups and their imports.

use std::ffi::{c_char, c_int, c_void};

use crate::*;

records! {
    struct urma_jetty_id_t: size 24, align 8 {
        0 => eid: urma_eid_t,
        16 => uasid: u32,
        20 => id: u32,
    }
    struct urma_rjfr_t: size 40, align 8 {
        0 => jfr_id: urma_jfr_id_t,
        24 => trans_mode: urma_transport_mode_t,
        28 => flag: urma_import_jetty_flag_t,
        32 => tp_type: urma_tp_type_t,
    }
    struct urma_jetty_cfg_t: size 80, align 8 {
        0 => id: u32,
        4 => flag: urma_jetty_flag_t,
        8 => jfs_cfg: urma_jfs_cfg_t,
        48 => recv as "": urma_jetty_cfg_recv,
        64 => jetty_grp: *mut urma_jetty_grp_t,
        72 => user_ctx: u64,
    }
    union urma_jetty_cfg_recv: size 16, align 8, in urma_jetty_cfg_t at 48 {
        0 => shared: urma_jetty_cfg_shared,
        0 => jfr_cfg: *mut urma_jfr_cfg_t,
    }
    struct urma_jetty_cfg_shared: size 16, align 8, in urma_jetty_cfg_t at 48 as "shared." {
        0 => jfr: *mut urma_jfr_t,
        8 => jfc: *mut urma_jfc_t,
    }
    struct urma_ext_t: size 8, align 4 {
        0 => flag: urma_ext_flag_t,
        4 => length: u32,
        8 => buf: [c_char; 0],
    }
    struct urma_rjetty_t: size 48, align 8 {
        0 => jetty_id: urma_jetty_id_t,
        24 => trans_mode: urma_transport_mode_t,
        28 => policy: urma_jetty_grp_policy_t,
        32 => type_: urma_target_type_t,
        36 => flag: urma_import_jetty_flag_t,
        40 => tp_type: urma_tp_type_t,
    }
    struct urma_target_jetty_t: size 64, align 8 {
        0 => urma_ctx: *mut urma_context_t,
        8 => id: urma_jetty_id_t,
        32 => handle: u64,
        40 => trans_mode: urma_transport_mode_t,
        44 => tp: urma_tp_t,
        48 => type_: urma_target_type_t,
        52 => flag: urma_import_jetty_flag_t,
        56 => policy: urma_jetty_grp_policy_t,
        60 => tp_type: urma_tp_type_t,
    }
    struct urma_jetty_attr_t: size 12, align 4 {
        0 => mask: u32,
        4 => rx_threshold: u32,
        8 => state: urma_jetty_state_t,
    }
    struct urma_jetty_opt_t: size 120, align 8 {
        0 => is_actived: bool,
        8 => jfs_opt: urma_jfs_opt_t,
        88 => reserved: [u64; 4],
    }
    struct urma_jetty_t: size 344 | 352, align 8 {
        0 => urma_ctx: *mut urma_context_t,
        8 => jetty_id: urma_jetty_id_t,
        32 => remote_jetty: *mut urma_target_jetty_t,
        40 => jetty_cfg: urma_jetty_cfg_t,
        120 => handle: u64,
        128 => event_mutex: pthread_mutex_t,
        168 | 176 => event_cond: pthread_cond_t,
        216 | 224 => async_events_acked: u32,
        224 | 232 => urma_jetty_opt: urma_jetty_opt_t,
    }
    struct urma_notifier_t: size 24, align 8 {
        0 => urma_ctx: *mut urma_context_t,
        8 => fd: c_int,
        16 => incomplete_tjetty_list: *mut c_void,
    }
    struct urma_notify_t: size 24, align 8 {
        0 => type_: urma_notify_type_t,
        4 => status: urma_status_t,
        8 => user_ctx: u64,
        16 => subject as "": urma_notify_subject,
    }
    union urma_notify_subject: size 8, align 8, in urma_notify_t at 16 {
        0 => tjetty: *mut urma_target_jetty_t,
        0 => jetty: *mut urma_jetty_t,
    }
    struct urma_jetty_grp_cfg_t: size 88, align 8 {
        0 => name: [c_char; 64],
        64 => flag: urma_jetty_grp_flag_t,
        68 => token_value: urma_token_t,
        72 => id: u32,
        76 => policy: urma_jetty_grp_policy_t,
        80 => user_ctx: u64,
    }
    struct urma_jetty_grp_t: size 280 | 296, align 8 {
        0 => urma_ctx: *mut urma_context_t,
        8 => jetty_grp_id: urma_jetty_id_t,
        32 => cfg: urma_jetty_grp_cfg_t,
        120 => jetty_cnt: u32,
        128 => jetty_list: *mut *mut urma_jetty_t,
        136 => list_mutex: pthread_mutex_t,
        176 | 184 => handle: u64,
        184 | 192 => event_mutex: pthread_mutex_t,
        224 | 240 => event_cond: pthread_cond_t,
        272 | 288 => async_events_acked: u32,
    }
}
