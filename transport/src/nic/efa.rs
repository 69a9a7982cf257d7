//! An open libfabric device.

use efa::{Device, Domain, Result};

use crate::Config;

#[derive(Clone, Debug)]
pub(crate) struct EfaNic {
    pub domain: Domain,
}

impl super::Nic for EfaNic {
    type Device = Device;

    fn devices(config: &Config) -> Result<Vec<Device>> {
        config.efa_discovery.devices()
    }

    fn name_of(device: &Device) -> &str {
        device.name()
    }

    fn open(device: &Device, _: &Config) -> Result<Self> {
        device.open().map(|domain| Self { domain })
    }
}
