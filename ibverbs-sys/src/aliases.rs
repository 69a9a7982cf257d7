//! The `#define`s that bindgen cannot follow.

use std::ffi::c_void;
use std::ptr::without_provenance_mut;

use crate::generated::types::*;
pub use crate::generated::types::{
    ib_uverbs_advise_mr_advice as ibv_advise_mr_advice,
    ib_uverbs_flow_action_esp as ibv_flow_action_esp,
    ib_uverbs_flow_action_esp_encap as ibv_flow_action_esp_encap,
    ib_uverbs_flow_action_esp_flags as ibv_flow_action_esp_flags,
    ib_uverbs_flow_action_esp_keymat as ibv_flow_action_esp_keymat,
    ib_uverbs_flow_action_esp_keymat_aes_gcm as ibv_flow_action_esp_keymat_aes_gcm,
    ib_uverbs_flow_action_esp_keymat_aes_gcm_iv_algo as ibv_flow_action_esp_keymat_aes_gcm_iv_algo,
    ib_uverbs_flow_action_esp_replay as ibv_flow_action_esp_replay,
    ib_uverbs_flow_action_esp_replay_bmp as ibv_flow_action_esp_replay_bmp,
};

/// The value of `ibv_context::abi_compat` when a [`verbs_context`] surrounds the context.
pub const __VERBS_ABI_IS_EXTENDED: *mut c_void = without_provenance_mut(usize::MAX);

/// What a parent domain's allocator returns to leave an allocation to the driver.
pub const IBV_ALLOCATOR_USE_DEFAULT: *mut c_void = without_provenance_mut(usize::MAX);

macro_rules! aliases {
    ($($kind:ident { $($alias:ident = $original:ident,)* })*) => {
        $($(
            #[doc = concat!("libibverbs' name for [`", stringify!($kind), "::", stringify!($original), "`].")]
            pub const $alias: $kind = $kind::$original;
        )*)*

        #[cfg(all(test, feature = "verify-headers"))]
        pub(crate) mod listed {
            rdma_sys_support::constants! { $($($alias = super::$alias.0,)*)* }
        }
    };
}

aliases! {
    ib_uverbs_access_flags {
        IBV_ACCESS_OPTIONAL_RANGE = IB_UVERBS_ACCESS_OPTIONAL_RANGE,
    }
    ib_uverbs_advise_mr_advice {
        IBV_ADVISE_MR_ADVICE_PREFETCH = IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH,
        IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE = IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE,
        IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT = IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT,
    }
    ib_uverbs_advise_mr_flag {
        IBV_ADVISE_MR_FLAG_FLUSH = IB_UVERBS_ADVISE_MR_FLAG_FLUSH,
    }
    ib_uverbs_query_port_flags {
        IBV_QPF_GRH_REQUIRED = IB_UVERBS_QPF_GRH_REQUIRED,
    }
    ib_uverbs_flow_action_esp_keymat {
        IBV_FLOW_ACTION_ESP_KEYMAT_AES_GCM = IB_UVERBS_FLOW_ACTION_ESP_KEYMAT_AES_GCM,
    }
    ib_uverbs_flow_action_esp_keymat_aes_gcm_iv_algo {
        IBV_FLOW_ACTION_IV_ALGO_SEQ = IB_UVERBS_FLOW_ACTION_IV_ALGO_SEQ,
    }
    ib_uverbs_flow_action_esp_replay {
        IBV_FLOW_ACTION_ESP_REPLAY_NONE = IB_UVERBS_FLOW_ACTION_ESP_REPLAY_NONE,
        IBV_FLOW_ACTION_ESP_REPLAY_BMP = IB_UVERBS_FLOW_ACTION_ESP_REPLAY_BMP,
    }
    ib_uverbs_flow_action_esp_flags {
        IBV_FLOW_ACTION_ESP_FLAGS_INLINE_CRYPTO = IB_UVERBS_FLOW_ACTION_ESP_FLAGS_INLINE_CRYPTO,
        IBV_FLOW_ACTION_ESP_FLAGS_FULL_OFFLOAD = IB_UVERBS_FLOW_ACTION_ESP_FLAGS_FULL_OFFLOAD,
        IBV_FLOW_ACTION_ESP_FLAGS_TUNNEL = IB_UVERBS_FLOW_ACTION_ESP_FLAGS_TUNNEL,
        IBV_FLOW_ACTION_ESP_FLAGS_TRANSPORT = IB_UVERBS_FLOW_ACTION_ESP_FLAGS_TRANSPORT,
        IBV_FLOW_ACTION_ESP_FLAGS_DECRYPT = IB_UVERBS_FLOW_ACTION_ESP_FLAGS_DECRYPT,
        IBV_FLOW_ACTION_ESP_FLAGS_ENCRYPT = IB_UVERBS_FLOW_ACTION_ESP_FLAGS_ENCRYPT,
        IBV_FLOW_ACTION_ESP_FLAGS_ESN_NEW_WINDOW = IB_UVERBS_FLOW_ACTION_ESP_FLAGS_ESN_NEW_WINDOW,
    }
}

/// The first of the access bits that a device may ignore.
pub const IBV_ACCESS_OPTIONAL_FIRST: u32 = IB_UVERBS_ACCESS_OPTIONAL_FIRST;
