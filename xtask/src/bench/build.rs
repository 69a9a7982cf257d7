//! The CPU time of a cold release build of a crate with one dependency.

use std::fs;

use super::Bench;
use super::table::{Row, Target};
use crate::shell::{Result, cargo, run, workspace_root};

/// Of the children that have been waited for.
fn cpu_seconds() -> Result<f64> {
    const TICKS_PER_SECOND: f64 = 100.0;
    let stat = fs::read_to_string("/proc/self/stat")?;
    let after_name = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    let ticks =
        after_name.skip(13).take(2).map(str::parse::<f64>).sum::<std::result::Result<f64, _>>();
    Ok(ticks? / TICKS_PER_SECOND)
}

fn cold(bench: &Bench, dependency: &str) -> Result<f64> {
    let folder = bench.scratch("cold");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(folder.join("src"))?;
    fs::write(folder.join("src/main.rs"), "fn main() {}\n")?;
    let package = "[package]\nname = \"cold\"\nedition = \"2024\"\n[workspace]\n[dependencies]\n";
    fs::write(folder.join("Cargo.toml"), format!("{package}{dependency}\n"))?;
    run(cargo().current_dir(&folder).args(["fetch", "--quiet"]))?;
    let before = cpu_seconds()?;
    run(cargo().current_dir(&folder).env("RUSTC_WRAPPER", "").args([
        "build",
        "--quiet",
        "--release",
        "--target-dir",
        "target",
    ]))?;
    Ok(cpu_seconds()? - before)
}

/// `rdma-io` is the quickest to build of the other verbs crates.
pub fn build(bench: &Bench) -> Result<Vec<Row>> {
    let path = workspace_root().join("ibverbs");
    let ours = cold(bench, &format!("safe-ibverbs = {{ path = {path:?} }}"))?;
    let row = Row::new("Cold release build, CPU seconds", ours, Target::RatioAtMost(0.5));
    Ok(vec![row.beside("`rdma-io` 0.0.2", cold(bench, "rdma-io = \"=0.0.2\"")?)])
}
