//! Development tasks.

mod bench;
mod dist;
mod shell;

use std::process::ExitCode;

use shell::{Result, cargo, run};

const USAGE: &str = "usage: cargo xtask bindgen [--check] [CRATE]...
       cargo xtask bench [--rounds N] [--stand-ins DIR] [--no-run | --no-build] [PART]...
       cargo xtask dist [--debug] DIR
       cargo xtask soak [--seconds 600] [--seed N] [--only NAME]";

fn dispatch(arguments: &[String]) -> Result<()> {
    match arguments {
        [task, rest @ ..] if task == "bindgen" => run(cargo()
            .args(["run", "--quiet", "--package", "xtask", "--bin", "xtask-bindgen"])
            .args(["--features", "generator", "--"])
            .args(rest)),
        [task, rest @ ..] if task == "bench" => bench::bench(rest),
        [task, folder] if task == "dist" && !folder.starts_with('-') => {
            dist::dist(folder.as_ref(), false)
        }
        [task, flag, folder] if task == "dist" && flag == "--debug" => {
            dist::dist(folder.as_ref(), true)
        }
        [task, rest @ ..] if task == "soak" => {
            run(cargo().args(["run", "--release", "--package", "rdma-soak", "--"]).args(rest))
        }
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
