//! Command lines.

use std::fmt::{self, Display};
use std::process::ExitCode;
use std::str::FromStr;

use lexopt::{Arg, ValueExt};

/// An example's result.
pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Runs an example, and prints its error in one line. `--help` prints `usage` instead.
pub fn run(usage: &str, example: impl FnOnce(Arguments) -> Result) -> ExitCode {
    if std::env::args_os().any(|argument| argument == "--help" || argument == "-h") {
        println!("{usage}");
        return ExitCode::SUCCESS;
    }
    match example(Arguments { parser: lexopt::Parser::from_env(), current: String::new() }) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

/// The program's arguments, read one at a time.
#[derive(Debug)]
pub struct Arguments {
    parser: lexopt::Parser,
    current: String,
}

impl Arguments {
    /// The next option, with its dashes, or the next bare word.
    pub fn next_word(&mut self) -> Result<Option<String>> {
        self.current = match self.parser.next()? {
            Some(Arg::Long(name)) => format!("--{name}"),
            Some(Arg::Short(letter)) => format!("-{letter}"),
            Some(Arg::Value(word)) => word.string()?,
            None => return Ok(None),
        };
        Ok(Some(self.current.clone()))
    }

    /// The value of the option that was just read.
    pub fn value<T: FromStr<Err: Display>>(&mut self) -> Result<T> {
        let text = self.parser.value()?.string()?;
        Ok(text.parse().map_err(|error| format!("{} {text}: {error}", self.current))?)
    }

    /// The error for the word that was just read.
    pub fn unknown<T>(&self) -> Result<T> {
        Err(format!("unknown argument {}; try --help", self.current).into())
    }
}

/// One of the three fabrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fabric {
    /// libibverbs.
    Verbs,
    /// liburma.
    Urma,
    /// libfabric.
    Efa,
}

impl Fabric {
    /// Each of them.
    pub const ALL: [Self; 3] = [Self::Verbs, Self::Urma, Self::Efa];
}

impl Display for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Verbs => "verbs",
            Self::Urma => "urma",
            Self::Efa => "efa",
        })
    }
}

impl FromStr for Fabric {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        let named = Self::ALL.into_iter().find(|fabric| fabric.to_string() == text);
        named.ok_or("choose verbs, urma or efa")
    }
}

/// `--fabric`, `--device`, `--provider` and `--mock`.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// Only this fabric.
    pub fabric: Option<Fabric>,
    /// A device of the system's library, and never the mock.
    pub device: Option<String>,
    /// A provider of the system's libfabric, and never the mock.
    pub provider: Option<String>,
    /// The mock, even if the system has a device.
    pub mock: bool,
}

impl Selection {
    /// Takes the word that was just read, which must be one of its options.
    pub fn parse(&mut self, arguments: &mut Arguments) -> Result {
        match arguments.current.as_str() {
            "--fabric" => self.fabric = Some(arguments.value()?),
            "--device" => self.device = Some(arguments.value()?),
            "--provider" => self.provider = Some(arguments.value()?),
            "--mock" => self.mock = true,
            _ => return arguments.unknown(),
        }
        if self.mock && self.needs_system() {
            Err("--mock cannot go with --device or --provider".into())
        } else if self.provider.is_some() && self.fabric.is_some_and(|fabric| fabric != Fabric::Efa)
        {
            Err("--provider applies only to --fabric efa".into())
        } else {
            Ok(())
        }
    }

    pub(crate) fn needs_system(&self) -> bool {
        self.device.is_some() || self.provider.is_some()
    }
}
