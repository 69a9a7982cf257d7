//! Compares the declarations with UMDK's headers, through a C compiler.
//!
//! `URMA_INCLUDE_PATH` lists the folders that hold `urma_api.h` and `urma_ubagg.h`, like `PATH`.

use std::collections::BTreeSet;
use std::env;
use std::path::PathBuf;

use rdma_sys_support::c_field_path;
use rdma_sys_support::probe::Headers;

use crate::{bonding, constants, enums, flags, provider, records};

fn folders() -> Vec<PathBuf> {
    let path = env::var_os("URMA_INCLUDE_PATH").unwrap_or("/usr/include/ub/umdk/urma".into());
    env::split_paths(&path).collect()
}

fn headers() -> Headers {
    Headers::in_folders(folders(), &["urma_api.h", "urma_provider.h", "urma_ubagg.h"])
}

/// C expressions, each beside the value that Rust has for it.
#[derive(Default)]
pub(crate) struct Facts(Vec<(String, u64)>);

impl Facts {
    pub fn constant(&mut self, name: &str, value: i64) {
        self.0.push((name.to_owned(), value as u64));
    }

    pub fn record<T>(&mut self, c_type: &str) {
        self.0.push((format!("sizeof({c_type})"), size_of::<T>() as u64));
        self.0.push((format!("_Alignof({c_type})"), align_of::<T>() as u64));
    }

    /// A member without a name is checked through its own members.
    pub fn field<T>(&mut self, c_type: &str, path: &str, name: &str, offset: usize) {
        if name.is_empty() {
            return;
        }
        let member = c_field_path(&format!("{path}{name}"));
        self.0.push((format!("offsetof({c_type}, {member})"), offset as u64));
        // A flexible array has no size in C.
        if size_of::<T>() > 0 {
            self.0.push((format!("sizeof((({c_type} *)0)->{member})"), size_of::<T>() as u64));
        }
    }

    /// Fills a bit-field in C, and expects `mask` in the word at `offset`.
    pub fn bits<W: Into<u64>>(&mut self, c_type: &str, member: &str, offset: usize, mask: W) {
        let expression = format!(
            "({{ {c_type} v; __builtin_memset(&v, 0, sizeof v); v.{member} = -1; \
             unsigned long long w = 0; __builtin_memcpy(&w, (char *)&v + {offset}, {}); w; }})",
            size_of::<W>()
        );
        self.0.push((expression, mask.into()));
    }

    fn assert_true_in_c(&self) {
        let in_c = headers().evaluate(self.0.iter().map(|(expression, _)| expression));
        let differences: Vec<_> = (self.0.iter().zip(in_c))
            .filter(|((_, rust), c)| rust != c)
            .map(|((expression, rust), c)| format!("{expression} is {c} in C and {rust} in Rust"))
            .collect();
        assert!(differences.is_empty(), "{}", differences.join("\n"));
        println!("{} facts agree", self.0.len());
    }
}

#[test]
fn layouts_and_constants_match() {
    let mut facts = Facts::default();
    for add in [
        constants::facts,
        enums::facts,
        flags::facts,
        bonding::facts,
        bonding::records::facts,
        provider::facts,
        records::device::facts,
        records::jetty::facts,
        records::memory::facts,
        records::queue::facts,
        records::request::facts,
        records::transport::facts,
        records::transport::bit_facts,
    ] {
        add(&mut facts);
    }
    facts.assert_true_in_c();
}

/// The C spelling of a Rust type in a signature.
fn c_type(rust: &str) -> String {
    if let Some(pointee) = rust.strip_prefix("*mut ") {
        return format!("{} *", c_type(pointee));
    } else if let Some(pointee) = rust.strip_prefix("*const ") {
        return format!("{} const *", c_type(pointee));
    }
    match rust {
        "" | "c_void" => "void".to_owned(),
        "c_int" | "c_char" => rust[2..].to_owned(),
        "usize" => "size_t".to_owned(),
        "u8" | "u16" | "u32" | "u64" => format!("uint{}_t", &rust[1..]),
        name => name.to_owned(),
    }
}

/// Each declared function's name, and its type as C spells it.
fn declared_functions() -> Vec<(&'static str, String)> {
    let declarations = include_str!("functions.rs").split(" fn ").skip(1);
    let parse = |text: &'static str| {
        let (name, rest) = text.split_once('(')?;
        let (parameters, rest) = rest.split_once(')')?;
        let result = rest.split_once(';')?.0.trim_start_matches(" -> ");
        let types = parameters.split(',').filter_map(|parameter| parameter.split_once(": "));
        let types: Vec<_> = types.map(|(_, rust)| c_type(rust.trim())).collect();
        let types = if types.is_empty() { "void".to_owned() } else { types.join(", ") };
        Some((name, format!("{} ({types})", c_type(result))))
    };
    declarations.map(|text| parse(text).expect("a declaration")).collect()
}

#[test]
fn every_function_has_its_c_type() {
    let same_type =
        |(name, c_type)| (format!("__builtin_types_compatible_p(__typeof__({name}), {c_type})"), 1);
    Facts(declared_functions().into_iter().map(same_type).collect()).assert_true_in_c();
}

#[test]
fn no_function_is_missing() {
    let header =
        folders().iter().find_map(|folder| std::fs::read_to_string(folder.join("urma_api.h")).ok());
    let header = header.expect("urma_api.h in URMA_INCLUDE_PATH");
    let prototypes = header.lines().filter(|line| line.starts_with(char::is_alphabetic));
    let names = prototypes.filter_map(|line| line.split_once('(')?.0.rsplit([' ', '*']).next());
    let in_c: BTreeSet<_> = names.filter(|name| name.starts_with("urma_")).collect();
    let declared = declared_functions().into_iter().map(|(name, _)| name).collect();
    assert!(in_c.len() > 100);
    assert_eq!(in_c.difference(&declared).collect::<Vec<_>>(), [] as [&&str; 0]);
}
