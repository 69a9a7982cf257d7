//! The bonding provider's part of the ABI, from `urma_ubagg.h`.

/// How the names of bonding devices begin.
pub const DEVICE_PREFIX: &str = "bonding_dev";

/// The immediate bits that survive a bonding device, which keeps the rest for itself.
pub const IMMEDIATE_BITS: u32 = 20;

/// The length of the extension on a segment's descriptor.
pub const SEGMENT_EXTENSION_LEN: usize = 976;

/// The extension on a jetty's descriptor is this header, then one byte for each local path, then
/// [`JETTY_EXTENSION_TARGET_LEN`] bytes for each target path.
pub const JETTY_EXTENSION_HEADER_LEN: usize = 32;

/// The bytes that one target path takes in a jetty's extension.
pub const JETTY_EXTENSION_TARGET_LEN: usize = 80;

constants! {
    URMA_UBAGG_DEV_MAX_NUM: usize = 20;
    BONDP_USER_CTL_SET_BONDING_MODE_LEGACY: u32 = 4;
    BONDP_USER_CTL_SET_BONDING_MODE: u32 = 7;
    BONDP_BONDING_MODE_STANDALONE: u32 = 0;
    BONDP_BONDING_MODE_ACTIVE_BACKUP: u32 = 1;
    BONDP_BONDING_MODE_BALANCE: u32 = 2;
    BONDP_BONDING_LEVEL_IODIE: u32 = 0;
    BONDP_BONDING_LEVEL_PORT: u32 = 1;
    BONDP_RJETTY_EXT_MASK_MULTI_PATH: u64 = 1;
    BONDP_RJETTY_EXT_MASK_HEALTH_CHECK: u64 = 2;
    BONDP_RJETTY_EXT_MASK_LOCAL_CTX: u64 = 4;
    BONDP_RJETTY_EXT_MASK_TARGET_CTX: u64 = 8;
}

pub use records::*;

pub(crate) mod records {
    records! {
        struct bondp_set_bonding_mode_in_t: size 8, align 4 {
            0 => bonding_mode: u32,
            4 => bonding_level: u32,
        }
        struct urma_bond_jetty_ext_v0_t: size 32, align 8 {
            0 => version: u8,
            8 => mask: u64,
            16 => is_multipath: u8,
            17 => is_health_check_enable: u8,
            20 => local_ctx_cnt: u32,
            24 => target_ctx_cnt: u32,
            28 => data: [u8; 0],
        }
    }
}
