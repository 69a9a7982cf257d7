//! Work requests and completion records.

use crate::*;

records! {
    struct urma_sge_t: size 32, align 8 {
        0 => addr: u64,
        8 => len: u32,
        16 => tseg: *mut urma_target_seg_t,
        24 => user_tseg: *mut urma_user_tseg_t,
    }
    struct urma_sg_t: size 16, align 8 {
        0 => sge: *mut urma_sge_t,
        8 => num_sge: u32,
    }
    struct urma_rw_wr_t: size 48, align 8 {
        0 => src: urma_sg_t,
        16 => dst: urma_sg_t,
        32 => target_hint: u8,
        40 => notify_data: u64,
    }
    struct urma_send_wr_t: size 40, align 8 {
        0 => src: urma_sg_t,
        16 => target_hint: u8,
        24 => imm_data: u64,
        32 => tseg: *mut urma_target_seg_t,
    }
    struct urma_cas_wr_t: size 32, align 8 {
        0 => dst: *mut urma_sge_t,
        8 => src: *mut urma_sge_t,
        16 => cmp as "": urma_cas_wr_cmp,
        24 => swap as "": urma_cas_wr_swap,
    }
    union urma_cas_wr_cmp: size 8, align 8, in urma_cas_wr_t at 16 {
        0 => cmp_data: u64,
        0 => cmp_addr: u64,
    }
    union urma_cas_wr_swap: size 8, align 8, in urma_cas_wr_t at 24 {
        0 => swap_data: u64,
        0 => swap_addr: u64,
    }
    struct urma_faa_wr_t: size 24, align 8 {
        0 => dst: *mut urma_sge_t,
        8 => src: *mut urma_sge_t,
        16 => add as "": urma_faa_wr_add,
    }
    union urma_faa_wr_add: size 8, align 8, in urma_faa_wr_t at 16 {
        0 => operand: u64,
        0 => operand_addr: u64,
    }
    struct urma_jfs_wr_t: size 80, align 8 {
        0 => opcode: urma_opcode_t,
        4 => flag: urma_jfs_wr_flag_t,
        8 => tjetty: *mut urma_target_jetty_t,
        16 => user_ctx: u64,
        24 => op as "": urma_jfs_wr_op,
        72 => next: *mut urma_jfs_wr_t,
    }
    union urma_jfs_wr_op: size 48, align 8, in urma_jfs_wr_t at 24 {
        0 => rw: urma_rw_wr_t,
        0 => send: urma_send_wr_t,
        0 => cas: urma_cas_wr_t,
        0 => faa: urma_faa_wr_t,
    }
    struct urma_jfr_wr_t: size 32, align 8 {
        0 => src: urma_sg_t,
        16 => user_ctx: u64,
        24 => next: *mut urma_jfr_wr_t,
    }
    struct urma_cr_token_t: size 8, align 4 {
        0 => token_id: u32,
        4 => token_value: urma_token_t,
    }
    struct urma_cr_t: size 80, align 8 {
        0 => status: urma_cr_status_t,
        8 => user_ctx: u64,
        16 => opcode: urma_cr_opcode_t,
        20 => flag: urma_cr_flag_t,
        24 => completion_len: u32,
        28 => local_id: u32,
        32 => remote_id: urma_jetty_id_t,
        56 => data as "": urma_cr_data,
        64 => tpn: u32,
        72 => user_data: usize,
    }
    union urma_cr_data: size 8, align 8, in urma_cr_t at 56 {
        0 => imm_data: u64,
        0 => invalid_token: urma_cr_token_t,
    }
}
