//! Development tasks.

mod shell;

use std::process::ExitCode;

use shell::{Result, cargo, run};

const USAGE: &str = "usage: cargo xtask bindgen [--check] [CRATE]...";

fn dispatch(arguments: &[String]) -> Result<()> {
    match arguments {
        [task, rest @ ..] if task == "bindgen" => run(cargo()
            .args(["run", "--quiet", "--package", "xtask", "--bin", "xtask-bindgen"])
            .args(["--features", "generator", "--"])
            .args(rest)),
        _ => Err(USAGE.into()),
    }
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match dispatch(&arguments) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error}");
            ExitCode::FAILURE
        }
    }
}
