//! Opening the devices that a configuration names. Everything here blocks, so keep it off the runtime.
//!
//! Each fabric has a `Nic`, which is an open device, with `Nic::all` and `Nic::first`.

#[cfg(feature = "efa")]
pub(crate) mod efa;
#[cfg(feature = "urma")]
pub(crate) mod urma;
#[cfg(feature = "verbs")]
pub(crate) mod verbs;

use std::time::Duration;

use verbs_core::{Error, ErrorKind, Result};

use crate::Config;

/// One fabric's open device.
pub(crate) trait Nic: Sized {
    type Device;

    fn devices(config: &Config) -> Result<Vec<Self::Device>>;

    fn name_of(device: &Self::Device) -> &str;

    /// Fails if the device is down, or lacks the configured address.
    fn open(device: &Self::Device, config: &Config) -> Result<Self>;

    /// Every configured device that opens, best first. None is an error, which says why.
    fn all(config: &Config) -> Result<Vec<Self>> {
        open_up_to(usize::MAX, config)
    }

    /// The best configured device that opens.
    fn first(config: &Config) -> Result<Self> {
        Ok(open_up_to(1, config)?.swap_remove(0))
    }
}

fn open_up_to<N: Nic>(most: usize, config: &Config) -> Result<Vec<N>> {
    let devices = N::devices(config)?;
    let rank = |device: &N::Device| match config.devices.is_empty() {
        true => Some(0),
        false => config.devices.iter().position(|wanted| {
            // libfabric names an EFA NIC's domain after the NIC.
            let name = N::name_of(device);
            name == wanted || name.strip_suffix("-rdm") == Some(wanted)
        }),
    };
    let mut chosen: Vec<_> = devices.iter().filter(|device| rank(device).is_some()).collect();
    chosen.sort_by_key(|device| rank(device));

    let mut first_error = None;
    let opened = chosen.into_iter().filter_map(|device| {
        let note = |error: Error| {
            tracing::debug!(device = N::name_of(device), %error, "passing over a device");
            first_error.get_or_insert(error);
        };
        N::open(device, config).map_err(note).ok()
    });
    let nics: Vec<_> = opened.take(most).collect();
    if !nics.is_empty() {
        return Ok(nics);
    }
    Err(first_error.unwrap_or_else(|| {
        let names: Vec<_> = devices.iter().map(N::name_of).collect();
        let cause = match names.is_empty() {
            true => "there is no device".to_owned(),
            false => format!("the configuration names none of {}", names.join(", ")),
        };
        Error::new(ErrorKind::NoDevice, "open", cause)
    }))
}

/// How much longer a driver spins for `bytes`. A long message takes longer than the usual spin lasts, so
/// a flow of them would have it sleep and wake for each. This keeps it awake from half a gigabyte a second.
pub(crate) fn spin_for(bytes: u64) -> Duration {
    Duration::from_nanos(bytes.saturating_mul(2))
}
