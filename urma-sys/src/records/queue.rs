//! Event channels, completion queues, send queues and receive queues.

use std::ffi::{c_char, c_int};

use crate::*;

records! {
    struct urma_jfce_cfg_t: size 16, align 8 {
        0 => depth: u32,
        8 => user_ctx: u64,
    }
    struct urma_jfce_t: size 24, align 8 {
        0 => urma_ctx: *mut urma_context_t,
        8 => fd: c_int,
        16 => ref_: urma_ref_t,
    }
    struct urma_jfc_cfg_t: size 32, align 8 {
        0 => depth: u32,
        4 => flag: urma_jfc_flag_t,
        8 => ceqn: u32,
        16 => jfce: *mut urma_jfce_t,
        24 => user_ctx: u64,
    }
    struct urma_jfc_attr_t: size 8, align 4 {
        0 => mask: u32,
        4 => moderate_count: u16,
        6 => moderate_period: u16,
    }
    struct urma_jfc_opt_t: size 80, align 8 {
        0 => jfc_opt_mask: urma_jfc_opt_mask,
        8 => is_actived: bool,
        16 => urma_jfc_cqe_base_addr: u64,
        24 => urma_jfc_id: u32,
        32 => urma_jfc_db_addr: u64,
        40 => urma_jfc_db_status: u8,
        42 => urma_jfc_pi: u16,
        44 => urma_jfc_pi_type: u16,
        46 => urma_jfc_ci: u16,
        48 => reserved: [u64; 4],
    }
    struct urma_jfc_t: size 248 | 256, align 8 {
        0 => urma_ctx: *mut urma_context_t,
        8 => jfc_id: urma_jfc_id_t,
        32 => jfc_cfg: urma_jfc_cfg_t,
        64 => handle: u64,
        72 => event_mutex: pthread_mutex_t,
        112 | 120 => event_cond: pthread_cond_t,
        160 | 168 => comp_events_acked: u32,
        164 | 172 => async_events_acked: u32,
        168 | 176 => urma_jfc_opt: urma_jfc_opt_t,
    }
    struct urma_jfs_opt_t: size 80, align 8 {
        0 => jfs_opt_mask: urma_jfs_opt_mask,
        8 => is_actived: bool,
        16 => urma_jfs_sqe_base_addr: u64,
        24 => urma_jfs_id: u32,
        32 => urma_jfs_db_addr: u64,
        40 => urma_jfs_db_status: u8,
        42 => urma_jfs_pi: u16,
        44 => urma_jfs_pi_type: u16,
        46 => urma_jfs_ci: u16,
        48 => reserved: [u64; 4],
    }
    struct urma_jfs_cfg_t: size 40, align 8 {
        0 => depth: u32,
        4 => flag: urma_jfs_flag_t,
        8 => trans_mode: urma_transport_mode_t,
        12 => priority: u8,
        13 => max_sge: u8,
        14 => max_rsge: u8,
        16 => max_inline_data: u32,
        20 => rnr_retry: u8,
        21 => err_timeout: u8,
        24 => jfc: *mut urma_jfc_t,
        32 => user_ctx: u64,
    }
    struct urma_jfs_t: size 256 | 264, align 8 {
        0 => urma_ctx: *mut urma_context_t,
        8 => jfs_id: urma_jfs_id_t,
        32 => jfs_cfg: urma_jfs_cfg_t,
        72 => handle: u64,
        80 => event_mutex: pthread_mutex_t,
        120 | 128 => event_cond: pthread_cond_t,
        168 | 176 => async_events_acked: u32,
        176 | 184 => urma_jfs_opt: urma_jfs_opt_t,
    }
    struct urma_jfs_attr_t: size 8, align 4 {
        0 => mask: u32,
        4 => state: urma_jfs_state_t,
    }
    struct urma_jfr_opt_t: size 80, align 8 {
        0 => jfr_opt_mask: urma_jfr_opt_mask,
        8 => is_actived: bool,
        16 => urma_jfr_rqe_base_addr: u64,
        24 => urma_jfr_id: u32,
        32 => urma_jfr_db_addr: u64,
        40 => urma_jfr_db_status: u8,
        42 => urma_jfr_pi: u16,
        44 => urma_jfr_pi_type: u16,
        46 => urma_jfr_ci: u16,
        48 => reserved: [u64; 4],
    }
    struct urma_jfr_cfg_t: size 48, align 8 {
        0 => id: u32,
        4 => depth: u32,
        8 => flag: urma_jfr_flag_t,
        12 => trans_mode: urma_transport_mode_t,
        16 => max_sge: u8,
        17 => min_rnr_timer: u8,
        24 => jfc: *mut urma_jfc_t,
        32 => token_value: urma_token_t,
        40 => user_ctx: u64,
    }
    struct urma_jfr_attr_t: size 12, align 4 {
        0 => mask: u32,
        4 => rx_threshold: u32,
        8 => state: urma_jfr_state_t,
    }
    struct urma_jfr_t: size 264 | 272, align 8 {
        0 => urma_ctx: *mut urma_context_t,
        8 => jfr_id: urma_jfr_id_t,
        32 => jfr_cfg: urma_jfr_cfg_t,
        80 => handle: u64,
        88 => event_mutex: pthread_mutex_t,
        128 | 136 => event_cond: pthread_cond_t,
        176 | 184 => async_events_acked: u32,
        184 | 192 => urma_jfr_opt: urma_jfr_opt_t,
    }
    struct urma_jfr_info_t: size 280, align 8 {
        0 => name: [c_char; 256],
        256 => eid: urma_eid_t,
        272 => uasid: u32,
        276 => id: u32,
    }
}
