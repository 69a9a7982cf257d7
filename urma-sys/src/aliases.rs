//! Type names that stand for other types.

use std::ffi::{c_char, c_int, c_void};

use crate::*;

pub type urma_status_t = c_int;
pub type urma_jfs_id_t = urma_jetty_id_t;
pub type urma_jfr_id_t = urma_jetty_id_t;
pub type urma_jfc_id_t = urma_jetty_id_t;
pub type urma_jfs_state_t = urma_jetty_state_t;
pub type urma_import_jetty_ex_cfg_t = urma_active_tp_cfg_t;
pub type urma_import_jfr_ex_cfg_t = urma_active_tp_cfg_t;
pub type urma_bind_jetty_ex_cfg_t = urma_active_tp_cfg_t;
pub type urma_async_event_cb = Option<unsafe extern "C" fn(*mut urma_async_event_t, *mut c_void)>;
pub type urma_advise_async_cb_func = Option<unsafe extern "C" fn(urma_status_t, *mut c_void)>;
pub type urma_log_cb_t = Option<unsafe extern "C" fn(c_int, *mut c_char)>;
pub type urma_loc_log_cb =
    Option<unsafe extern "C" fn(c_int, *const c_char, *const c_char, c_int, *mut c_char)>;
