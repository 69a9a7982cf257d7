//! An open URMA device.

use urma::{Context, Device, Error, ErrorKind, JettyBuilder, Result};

use crate::Config;

#[derive(Clone, Debug)]
pub(crate) struct UrmaNic {
    pub context: Context,
}

impl super::Nic for UrmaNic {
    type Device = Device;

    fn devices(config: &Config) -> Result<Vec<Device>> {
        let mut devices =
            config.urma_library.as_ref().map_or_else(urma::devices, urma::devices_in)?;
        // A bonding device is made of the others, and reaches only its like.
        devices.sort_by_key(|device| !device.is_bonding());
        Ok(devices)
    }

    fn name_of(device: &Device) -> &str {
        device.name()
    }

    fn open(device: &Device, config: &Config) -> Result<Self> {
        let context = device.open_with(&config.urma_options)?;
        let ports = &context.attributes().ports;
        if !ports.is_empty() && !ports.iter().any(|port| port.is_active()) {
            let cause = format!("{} has no active port", device.name());
            return Err(Error::new(ErrorKind::NoDevice, "open", cause));
        }
        Ok(Self { context })
    }
}

/// Applies the configured priority, retries and timeout.
pub(crate) fn configure(mut builder: JettyBuilder, config: &Config) -> JettyBuilder {
    if let Some(priority) = config.priority {
        builder = builder.priority(priority);
    }
    if let Some(retries) = config.rnr_retry {
        builder = builder.rnr_retry(retries);
    }
    if let Some(code) = config.ack_timeout {
        builder = builder.err_timeout(code);
    }
    builder
}
