//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;

use lexopt::prelude::*;
use rdma_mock::{Fault, Profile};

pub const USAGE: &str = "\
usage: rdma-mock run [OPTION]... [--] COMMAND [ARGUMENT]...

Runs COMMAND on mock RDMA devices, and exits with its status.

  --fabric DIR    share the fabric with other runs that name this folder
  --profile NAME  imitate a device, such as mlx5 or rxe; one for each library
  --infiniband    give the devices InfiniBand ports, in place of RoCE
  --seed N        be as awkward as is legal, in the way that this seed decides
  --fault SPEC    inject a fault in each process, such as fail=ibv_reg_mr,nth=2
  --strict        exit with 1 if COMMAND succeeds but the checker found misuse
  --leaks         count objects that are alive when a process exits as misuse
  --receives      count a change to the buffer of a posted receive as misuse
  --trace         print the calls";

#[derive(Default)]
pub struct Options {
    pub fabric: Option<PathBuf>,
    pub profiles: Vec<String>,
    pub seed: Option<u64>,
    pub faults: Vec<String>,
    pub strict: bool,
    pub leaks: bool,
    pub receives: bool,
    pub infiniband: bool,
    pub trace: bool,
    pub program: OsString,
    pub arguments: Vec<OsString>,
}

impl Options {
    /// Gives `None` if only help is wanted.
    pub fn parse() -> crate::Result<Option<Self>> {
        let (mut parser, mut options) = (lexopt::Parser::from_env(), Self::default());
        match parser.next()? {
            Some(Value(task)) if task == "run" => {}
            Some(Long("help") | Short('h')) => return Ok(None),
            _ => return Err(format!("expected `run`\n{USAGE}").into()),
        }
        loop {
            match parser.next()?.ok_or("no command was given")? {
                Long("fabric") => options.fabric = Some(parser.value()?.into()),
                Long("profile") => {
                    options.profiles.push(parser.value()?.parse::<Profile>()?.to_string());
                }
                Long("seed") => options.seed = Some(parser.value()?.parse()?),
                Long("fault") => {
                    let fault = parser.value()?.string()?;
                    _ = fault.parse::<Fault>()?;
                    options.faults.push(fault);
                }
                Long("strict") => options.strict = true,
                Long("leaks") => options.leaks = true,
                Long("receives") => options.receives = true,
                Long("infiniband") => options.infiniband = true,
                Long("trace") => options.trace = true,
                Long("help") | Short('h') => return Ok(None),
                Value(program) => {
                    let arguments = parser.raw_args()?.collect();
                    return Ok(Some(Self { program, arguments, ..options }));
                }
                other => return Err(other.unexpected().into()),
            }
        }
    }
}
