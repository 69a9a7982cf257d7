//! Transport channels and network addresses.

use crate::*;

records! {
    struct urma_cc_entry_t: size 6, align 1, packed 1 {
        0 => alg: urma_tp_cc_alg_t,
        4 => cc_pattern_idx: u8,
        5 => cc_priority: u8,
    }
    struct urma_tp_t: size 4, align 4 {
        0 => tpn: u32,
    }
    struct urma_tp_cfg_t: size 16, align 4 {
        0 => flag: urma_tp_cfg_flag_t,
        4 => trans_mode: urma_transport_mode_t,
        8 => retry_num: u8,
        9 => retry_factor: u8,
        10 => ack_timeout: u8,
        11 => dscp: u8,
        12 => oor_cnt: u32,
    }
    struct urma_net_addr_t: size 48, align 8 {
        0 => sin_family: u16,
        4 => ip as "": urma_net_addr_ip,
        24 => vlan: u64,
        32 => mac: [u8; 6],
        40 => prefix_len: u32,
    }
    union urma_net_addr_ip: size 16, align 4, in urma_net_addr_t at 4 {
        0 => in4: u32,
        0 => in6: [u32; 4],
    }
    struct urma_net_addr_info_t: size 56, align 8 {
        0 => netaddr: urma_net_addr_t,
        48 => index: u32,
    }
    struct urma_tp_attr_t: size 112, align 8 {
        0 => flag: urma_tp_mod_flag_t,
        4 => peer_tpn: u32,
        8 => state: urma_tp_state_t,
        12 => tx_psn: u32,
        16 => rx_psn: u32,
        20 => mtu: urma_mtu_t,
        24 => cc_pattern_idx: u8,
        28 => oos_cnt: u32,
        32 => local_net_addr_idx: u32,
        40 => peer_net_addr: urma_net_addr_t,
        88 => data_udp_start: u16,
        90 => ack_udp_start: u16,
        92 => udp_range: u8,
        93 => hop_limit: u8,
        96 => flow_label: u32,
        100 => port_id: u8,
        101 => mn: u8,
        104 => peer_trans_type: urma_transport_type_t,
    }
    struct urma_get_tp_cfg_t: size 40, align 8 {
        0 => flag: urma_get_tp_cfg_flag_t,
        4 => trans_mode: urma_transport_mode_t,
        8 => local_eid: urma_eid_t,
        24 => peer_eid: urma_eid_t,
    }
    struct urma_tp_info_t: size 8, align 8 {
        0 => tp_handle: u64,
    }
    struct urma_active_tp_attr_t: size 16, align 8 {
        0 => tx_psn: u32,
        4 => rx_psn: u32,
        8 => reserved: u64,
    }
    struct urma_active_tp_cfg_t: size 40, align 8 {
        0 => tp_handle: u64,
        8 => peer_tp_handle: u64,
        16 => tag: u64,
        24 => tp_attr: urma_active_tp_attr_t,
    }
    struct urma_tp_attr_value_t: size 128, align 1, packed 1 {
        0 => bits_0 as "": u8,
        1 => sip: [u8; 16],
        17 => dip: [u8; 16],
        33 => sma: [u8; 6],
        39 => dma: [u8; 6],
        45 => bits_45 as "": u32,
        49 => ttl: u8,
        50 => ack_udp_srcport: u16,
        52 => data_udp_srcport: u16,
        54 => bits_54 as "": u8,
        55 => sl_bitmap: u16,
        57 => bits_57 as "": u8,
        58 => reserved: [u8; 70],
    }
}

bit_fields! {
    urma_tp_attr_value_t {
        retry_times_init, with_retry_times_init: bits_0(u8) 0..3,
        at, with_at: bits_0(u8) 3..8,
        vlan_id, with_vlan_id: bits_45(u32) 0..12,
        vlan_en, with_vlan_en: bits_45(u32) 12..13,
        dscp, with_dscp: bits_45(u32) 13..19,
        at_times, with_at_times: bits_45(u32) 19..24,
        sl, with_sl: bits_45(u32) 24..28,
        udp_srcport_range, with_udp_srcport_range: bits_54(u8) 0..4,
        spray_en, with_spray_en: bits_54(u8) 4..5,
        udp_global_en, with_udp_global_en: bits_54(u8) 5..6,
        dscp_config_mode, with_dscp_config_mode: bits_57(u8) 0..1,
    }
}
