//! Tokens and segments.

use std::ffi::c_char;

use crate::*;

records! {
    struct urma_token_t: size 4, align 4 {
        0 => token: u32,
    }
    struct urma_ubva_t: size 28, align 1, packed 1 {
        0 => eid: urma_eid_t,
        16 => uasid: u32,
        20 => va: u64,
    }
    struct urma_token_id_t: size 40, align 8 {
        0 => urma_ctx: *mut urma_context_t,
        8 => token_id: u32,
        16 => handle: u64,
        24 => ref_: urma_ref_t,
        32 => flag: urma_token_id_flag_t,
    }
    struct urma_seg_cfg_t: size 48, align 8 {
        0 => va: u64,
        8 => len: u64,
        16 => token_id: *mut urma_token_id_t,
        24 => token_value: urma_token_t,
        28 => flag: urma_reg_seg_flag_t,
        32 => user_ctx: u64,
        40 => iova: u64,
    }
    struct urma_seg_t: size 48, align 8 {
        0 => ubva: urma_ubva_t,
        32 => len: u64,
        40 => attr: urma_seg_attr_t,
        44 => token_id: u32,
    }
    struct urma_target_seg_t: size 88, align 8 {
        0 => seg: urma_seg_t,
        48 => user_ctx: u64,
        56 => mva: u64,
        64 => urma_ctx: *mut urma_context_t,
        72 => token_id: *mut urma_token_id_t,
        80 => handle: u64,
    }
    struct urma_user_tseg_t: size 12, align 4 {
        0 => attr: urma_seg_attr_t,
        4 => token_id: u32,
        8 => token_value: urma_token_t,
    }
    struct urma_ur_t: size 288, align 8 {
        0 => name: [c_char; 256],
        256 => size: u64,
        264 => attr: urma_ur_attr_t,
        272 => token: u64,
        280 => user_ctx: u64,
    }
    struct urma_target_ur_t: size 288, align 8 {
        0 => name: [c_char; 256],
        256 => size: u64,
        264 => flag: urma_import_ur_flag_t,
        272 => tseg_list: *mut *mut urma_target_seg_t,
        280 => cnt: u32,
    }
    struct urma_seg_info_t: size 56, align 8 {
        0 => seg: urma_seg_t,
        48 => idx_in_ur: u32,
    }
    struct urma_ur_info_t: size 272, align 8 {
        0 => name: [c_char; 256],
        256 => size: u64,
        264 => attr: urma_ur_attr_t,
        268 => cnt: u32,
        272 => seg_list: [urma_seg_info_t; 0],
    }
}
