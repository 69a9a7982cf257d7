//! The flag words. Each is a union of bit-fields and a `value` in C.

flag_words! {
    urma_tp_type_en(u32) as "union urma_tp_type_en" {
        rtp, with_rtp: 0..1,
        ctp, with_ctp: 1..2,
        utp, with_utp: 2..3,
    }
    urma_device_feature_t(u32) {
        oor, with_oor: 0..1,
        jfc_per_wr, with_jfc_per_wr: 1..2,
        stride_op, with_stride_op: 2..3,
        load_store_op, with_load_store_op: 3..4,
        non_pin, with_non_pin: 4..5,
        pmem, with_pmem: 5..6,
        jfc_inline, with_jfc_inline: 6..7,
        spray_en, with_spray_en: 7..8,
        selective_retrans, with_selective_retrans: 8..9,
        live_migrate, with_live_migrate: 9..10,
        dca, with_dca: 10..11,
        jetty_grp, with_jetty_grp: 11..12,
        error_suspend, with_error_suspend: 12..13,
        outorder_comp, with_outorder_comp: 13..14,
        mn, with_mn: 14..15,
        clan, with_clan: 15..16,
        muti_seg_per_token_id, with_muti_seg_per_token_id: 16..17,
        ipourma_en, with_ipourma_en: 17..18,
        ctp_en, with_ctp_en: 18..19,
        uboe, with_uboe: 19..20,
    }
    urma_atomic_feature_t(u32) {
        cas, with_cas: 0..1,
        swap, with_swap: 1..2,
        fetch_and_add, with_fetch_and_add: 2..3,
        fetch_and_sub, with_fetch_and_sub: 3..4,
        fetch_and_and, with_fetch_and_and: 4..5,
        fetch_and_or, with_fetch_and_or: 5..6,
        fetch_and_xor, with_fetch_and_xor: 6..7,
    }
    urma_order_type_cap_t(u32) {
        ot, with_ot: 0..1,
        oi, with_oi: 1..2,
        ol, with_ol: 2..3,
        no, with_no: 3..4,
    }
    urma_tp_type_cap_t(u32) {
        rtp, with_rtp: 0..1,
        ctp, with_ctp: 1..2,
        utp, with_utp: 2..3,
    }
    urma_tp_feature_t(u32) {
        rm_multi_path, with_rm_multi_path: 0..1,
        rc_multi_path, with_rc_multi_path: 1..2,
    }
    urma_jfc_flag_t(u32) {
        lock_free, with_lock_free: 0..1,
        jfc_inline, with_jfc_inline: 1..2,
        non_blocking, with_non_blocking: 2..3,
        has_drv_ext, with_has_drv_ext: 3..4,
    }
    urma_jfc_opt_mask(u64) as "union urma_jfc_opt_mask" {
        urma_jfc_cqe_base_addr, with_urma_jfc_cqe_base_addr: 0..1,
        urma_jfc_db_addr, with_urma_jfc_db_addr: 1..2,
        urma_jfc_id, with_urma_jfc_id: 2..3,
        urma_jfc_pi, with_urma_jfc_pi: 3..4,
        urma_jfc_pi_type, with_urma_jfc_pi_type: 4..5,
        urma_jfc_ci, with_urma_jfc_ci: 5..6,
        urma_jfc_db_status, with_urma_jfc_db_status: 6..7,
    }
    urma_jfs_flag_t(u32) {
        lock_free, with_lock_free: 0..1,
        error_suspend, with_error_suspend: 1..2,
        outorder_comp, with_outorder_comp: 2..3,
        order_type, with_order_type: 3..11,
        multi_path, with_multi_path: 11..12,
        ctp_rc_mul_path_mode, with_ctp_rc_mul_path_mode: 12..13,
        non_blocking, with_non_blocking: 13..14,
        has_drv_ext, with_has_drv_ext: 14..15,
    }
    urma_jfs_opt_mask(u64) as "union urma_jfs_opt_mask" {
        urma_jfs_cqe_base_addr, with_urma_jfs_cqe_base_addr: 0..1,
        urma_jfs_db_addr, with_urma_jfs_db_addr: 1..2,
        urma_jfs_id, with_urma_jfs_id: 2..3,
        urma_jfs_pi, with_urma_jfs_pi: 3..4,
        urma_jfs_pi_type, with_urma_jfs_pi_type: 4..5,
        urma_jfs_ci, with_urma_jfs_ci: 5..6,
        urma_jfs_db_status, with_urma_jfs_db_status: 6..7,
    }
    urma_jfr_flag_t(u32) {
        token_policy, with_token_policy: 0..3,
        tag_matching, with_tag_matching: 3..4,
        lock_free, with_lock_free: 4..5,
        order_type, with_order_type: 5..13,
        has_drv_ext, with_has_drv_ext: 13..14,
        non_blocking, with_non_blocking: 14..15,
    }
    urma_jfr_opt_mask(u64) as "union urma_jfr_opt_mask" {
        urma_jfr_cqe_base_addr, with_urma_jfr_cqe_base_addr: 0..1,
        urma_jfr_db_addr, with_urma_jfr_db_addr: 1..2,
        urma_jfr_id, with_urma_jfr_id: 2..3,
        urma_jfr_pi, with_urma_jfr_pi: 3..4,
        urma_jfr_pi_type, with_urma_jfr_pi_type: 4..5,
        urma_jfr_ci, with_urma_jfr_ci: 5..6,
        urma_jfr_db_status, with_urma_jfr_db_status: 6..7,
    }
    urma_import_jetty_flag_t(u32) {
        token_policy, with_token_policy: 0..3,
        order_type, with_order_type: 3..11,
        share_tp, with_share_tp: 11..12,
        has_drv_ext, with_has_drv_ext: 12..13,
        has_user_info, with_has_user_info: 13..14,
    }
    urma_jetty_flag_t(u32) {
        share_jfr, with_share_jfr: 0..1,
        non_blocking, with_non_blocking: 1..2,
        has_drv_ext, with_has_drv_ext: 2..3,
        has_user_info, with_has_user_info: 3..4,
    }
    urma_ext_flag_t(u32) {
        enable, with_enable: 0..1,
    }
    urma_jetty_grp_flag_t(u32) {
        token_policy, with_token_policy: 0..3,
    }
    urma_reg_seg_flag_t(u32) {
        token_policy, with_token_policy: 0..3,
        cacheable, with_cacheable: 3..4,
        dsva, with_dsva: 4..5,
        access, with_access: 5..11,
        non_pin, with_non_pin: 11..12,
        user_iova, with_user_iova: 12..13,
        token_id_valid, with_token_id_valid: 13..14,
    }
    urma_seg_attr_t(u32) {
        token_policy, with_token_policy: 0..3,
        cacheable, with_cacheable: 3..4,
        dsva, with_dsva: 4..5,
        access, with_access: 5..11,
        non_pin, with_non_pin: 11..12,
        user_iova, with_user_iova: 12..13,
        user_token_id, with_user_token_id: 13..14,
        has_user_info, with_has_user_info: 14..15,
    }
    urma_import_seg_flag_t(u32) {
        cacheable, with_cacheable: 0..1,
        access, with_access: 1..7,
        mapping, with_mapping: 7..8,
    }
    urma_token_id_flag_t(u32) {
        multi_seg, with_multi_seg: 0..1,
    }
    urma_jfs_wr_flag_t(u32) {
        place_order, with_place_order: 0..2,
        comp_order, with_comp_order: 2..3,
        fence, with_fence: 3..4,
        solicited_enable, with_solicited_enable: 4..5,
        complete_enable, with_complete_enable: 5..6,
        inline_flag, with_inline_flag: 6..7,
        db_bypass, with_db_bypass: 7..8,
        udf, with_udf: 8..9,
        has_drv_ext, with_has_drv_ext: 9..10,
    }
    urma_jfr_wr_flag_t(u32) {
        complete_type, with_complete_type: 0..1,
    }
    urma_cr_flag_t(u8) {
        s_r, with_s_r: 0..1,
        jetty, with_jetty: 1..2,
        suspend_done, with_suspend_done: 2..3,
        flush_err_done, with_flush_err_done: 3..4,
    }
    urma_ur_attr_t(u32) {
    }
    urma_import_ur_flag_t(u32) {
        mapping, with_mapping: 0..2,
    }
    urma_tp_cfg_flag_t(u32) {
        target, with_target: 0..1,
        loopback, with_loopback: 1..2,
        dca_enable, with_dca_enable: 2..3,
        bonding, with_bonding: 3..4,
    }
    urma_tp_attr_mask_t(u32) {
        flag, with_flag: 0..1,
        peer_tpn, with_peer_tpn: 1..2,
        state, with_state: 2..3,
        tx_psn, with_tx_psn: 3..4,
        rx_psn, with_rx_psn: 4..5,
        mtu, with_mtu: 5..6,
        cc_pattern_idx, with_cc_pattern_idx: 6..7,
        oos_cnt, with_oos_cnt: 7..8,
        local_net_addr_idx, with_local_net_addr_idx: 8..9,
        peer_net_addr, with_peer_net_addr: 9..10,
        data_udp_start, with_data_udp_start: 10..11,
        ack_udp_start, with_ack_udp_start: 11..12,
        udp_range, with_udp_range: 12..13,
        hop_limit, with_hop_limit: 13..14,
        flow_label, with_flow_label: 14..15,
        port_id, with_port_id: 15..16,
        mn, with_mn: 16..17,
        peer_trans_type, with_peer_trans_type: 17..18,
    }
    urma_tp_mod_flag_t(u32) {
        oor_en, with_oor_en: 0..1,
        sr_en, with_sr_en: 1..2,
        cc_en, with_cc_en: 2..3,
        cc_alg, with_cc_alg: 3..7,
        spray_en, with_spray_en: 7..8,
        clan, with_clan: 8..9,
    }
    urma_get_tp_cfg_flag_t(u32) {
        ctp, with_ctp: 0..1,
        rtp, with_rtp: 1..2,
        utp, with_utp: 2..3,
        uboe, with_uboe: 3..4,
        pre_defined, with_pre_defined: 4..5,
        dynamic_defined, with_dynamic_defined: 5..6,
        udp, with_udp: 6..11,
        group_id, with_group_id: 11..26,
    }
}
