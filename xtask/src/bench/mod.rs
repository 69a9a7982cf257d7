//! Runs every benchmark beside its baseline, and prints the table of `docs/performance.md`.

mod build;
mod counts;
mod growth;
mod pair;
mod table;
mod timings;

use std::cell::OnceCell;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use crate::shell::{Result, cargo, run, workspace_root};
use table::Row;

type Part = fn(&Bench) -> Result<Vec<Row>>;

const PARTS: [(&str, Part); 9] = [
    ("instructions", counts::instructions),
    ("allocations", counts::allocations),
    ("perftest", timings::perftest),
    ("streams", timings::streams),
    ("transfers", timings::transfers),
    ("mock", timings::mock),
    ("growth", growth::growth),
    ("build", build::build),
    ("peers", counts::peers),
];

const FABRICS: [&str; 3] = ["verbs", "urma", "efa"];

/// What the parts share.
struct Bench {
    /// How many times each timing is taken.
    rounds: usize,
    target: PathBuf,
    stand_ins: OnceCell<PathBuf>,
}

impl Bench {
    fn scratch(&self, name: &str) -> PathBuf {
        self.target.join("bench").join(name)
    }

    /// Builds an example with the default release settings, and gives its path.
    fn example(&self, name: &str) -> Result<PathBuf> {
        run(cargo()
            .args(["build", "--quiet", "--release", "--package", "rdma-examples"])
            .args(["--example", name]))?;
        Ok(self.target.join("release/examples").join(name))
    }

    /// A folder of `cargo xtask dist`, which is made unless `--stand-ins` names one.
    fn stand_ins(&self) -> Result<&PathBuf> {
        let folder = self.scratch("stand-ins");
        if self.stand_ins.get().is_none() {
            crate::dist::dist(&folder, false)?;
        }
        Ok(self.stand_ins.get_or_init(|| folder))
    }

    /// Takes the figures once a round, so that a slow spell touches all of them, and gives each one's
    /// median.
    fn medians<const N: usize>(
        &self,
        mut round: impl FnMut() -> Result<[f64; N]>,
    ) -> Result<[f64; N]> {
        let mut rounds = (0..self.rounds).map(|_| round()).collect::<Result<Vec<_>>>()?;
        Ok(std::array::from_fn(|index| {
            rounds.sort_by(|a, b| a[index].total_cmp(&b[index]));
            rounds[rounds.len() / 2][index]
        }))
    }
}

/// A part that fails does not stop the others. A missed target is no failure.
pub fn bench(arguments: &[String]) -> Result<()> {
    let (mut rounds, stand_ins, mut names) = (5, OnceCell::new(), arguments);
    while let [flag, value, rest @ ..] = names {
        match flag.as_str() {
            "--rounds" => {
                let count = value.parse::<NonZeroUsize>();
                rounds = count.map_err(|error| format!("--rounds: {error}"))?.get();
            }
            "--stand-ins" => _ = stand_ins.set(PathBuf::from(value)),
            _ => break,
        }
        names = rest;
    }
    let known = PARTS.map(|(name, _)| name);
    if let Some(name) = names.iter().find(|name| !known.contains(&name.as_str())) {
        return Err(format!("{name} is not one of: {}", known.join(" ")).into());
    }
    let target = std::env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into());
    let target = workspace_root().canonicalize()?.join(target);
    let bench = Bench { rounds, target, stand_ins };
    let (mut rows, mut failed) = (Vec::new(), Vec::new());
    for (name, part) in PARTS {
        if names.is_empty() || names.iter().any(|chosen| chosen == name) {
            eprintln!("measuring: {name}");
            match part(&bench) {
                Ok(more) => rows.extend(more),
                Err(error) => failed.push(format!("{name}: {error}")),
            }
        }
    }
    table::print(&rows);
    if failed.is_empty() { Ok(()) } else { Err(failed.join("\n").into()) }
}
