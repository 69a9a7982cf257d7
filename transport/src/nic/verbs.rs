//! An open verbs device.

use ibverbs::{
    ConnectOptions, Context, Device, Error, ErrorKind, Gid, Path, Port, ProtectionDomain, Result,
};

use crate::Config;

#[derive(Clone, Debug)]
pub(crate) struct VerbsNic {
    pub domain: ProtectionDomain,
    pub port: Port,
    /// With the configured path, retries and timeout.
    pub connect_options: ConnectOptions,
}

impl super::Nic for VerbsNic {
    type Device = Device;

    fn devices(config: &Config) -> Result<Vec<Device>> {
        config.verbs_library.as_ref().map_or_else(ibverbs::devices, ibverbs::devices_in)
    }

    fn name_of(device: &Device) -> &str {
        device.name()
    }

    fn open(device: &Device, config: &Config) -> Result<Self> {
        if device.is_iwarp() {
            let cause =
                format!("{} runs iWARP, which connects only through rdma_cm", device.name());
            return Err(Error::new(ErrorKind::Unsupported, "open", cause));
        }
        let context = device.open()?;
        let numbers =
            config.port.map_or(1..=context.attributes().port_count, |number| number..=number);
        let ports = numbers.map(|number| port(&context, number, config));
        let port = ports.reduce(Result::or).unwrap_or_else(|| Err(unusable(&context, "a port")))?;
        let domain = ProtectionDomain::new(&context)?;
        Ok(Self { domain, port, connect_options: connect_options(config) })
    }
}

fn port(context: &Context, number: u8, config: &Config) -> Result<Port> {
    if !context.port_attributes(number)?.is_active() {
        return Err(unusable(context, &format!("an active port {number}")));
    }
    let Some(address) = config.gid else {
        return match config.gid_index {
            Some(index) => context.port_with_gid(number, index),
            None => context.port(number),
        };
    };
    // RoCE lists an address once for v1 and then for v2, which is the one that is routed.
    let entry = context.gids(number)?.into_iter().rfind(|entry| {
        entry.gid == Gid::from(address) && config.gid_index.is_none_or(|index| index == entry.index)
    });
    let entry = entry.ok_or_else(|| unusable(context, &format!("the GID {address}")))?;
    context.port_with_gid(number, entry.index)
}

fn unusable(context: &Context, lack: &str) -> Error {
    Error::new(ErrorKind::NoDevice, "open", format!("{} lacks {lack}", context.device().name()))
}

fn connect_options(config: &Config) -> ConnectOptions {
    let path = Path::new().traffic_class(config.traffic_class).service_level(config.service_level);
    let mut options = ConnectOptions::new().path(path);
    if let Some(retries) = config.retry_count {
        options = options.retry_count(retries);
    }
    if let Some(retries) = config.rnr_retry {
        options = options.rnr_retry(retries);
    }
    if let Some(code) = config.ack_timeout {
        options = options.ack_timeout(code);
    }
    options
}
