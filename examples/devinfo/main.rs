//! Lists each fabric's devices, with their limits and addresses.

#![forbid(unsafe_code)]

mod efa;
mod urma;
mod verbs;

use std::process::ExitCode;

use rdma_examples::{Arguments, Fabric, Result, Selection};

const USAGE: &str = "\
Usage: devinfo [OPTIONS]

  --fabric verbs|urma|efa  Only this fabric
  --device NAME            Only this device
  --provider NAME          This libfabric provider in place of efa
  --mock                   The mock's devices in place of the system's";

fn main() -> ExitCode {
    rdma_examples::run(USAGE, devinfo)
}

fn devinfo(mut arguments: Arguments) -> Result {
    let mut selection = Selection::default();
    while arguments.next_word()?.is_some() {
        selection.parse(&mut arguments)?;
    }
    let mock = selection.mock.then(rdma_mock::Fabric::new);
    let mut total = 0;
    for fabric in selection.fabric.map_or(Fabric::ALL.into(), |fabric| vec![fabric]) {
        println!("{fabric}{}", if mock.is_some() { " (the mock)" } else { "" });
        let listed = match fabric {
            Fabric::Verbs => verbs::list(&selection, mock.as_ref()),
            Fabric::Urma => urma::list(&selection, mock.as_ref()),
            Fabric::Efa => efa::list(&selection, mock.as_ref()),
        };
        match listed {
            Ok(0) => println!("  no devices"),
            Ok(count) => total += count,
            Err(error) => println!("  {error}"),
        }
    }
    match selection.device {
        Some(name) if total == 0 => Err(format!("there is no device named {name}").into()),
        _ => Ok(()),
    }
}

/// The names of the features that a device has.
fn features(all: &[(&'static str, bool)]) -> String {
    let names: Vec<_> = all.iter().filter(|(_, has)| *has).map(|(name, _)| *name).collect();
    if names.is_empty() { "none".to_owned() } else { names.join(", ") }
}
