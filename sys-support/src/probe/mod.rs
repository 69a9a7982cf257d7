//! Compares bindings with installed headers, by compiling C while a test runs.
//!
//! [`Headers::differences`] checks layouts and constants. [`Headers::spy`] builds the headers'
//! inline functions so that a test can run each beside its port. `CC` chooses the compiler.
//! Everything here is for tests, and panics on failure.

mod spy;

use std::fmt::Write;
use std::fs;
use std::path::PathBuf;

pub use spy::{Call, Spy};
use tempfile::TempDir;

use crate::{Origin, Record, SharedObject, c_field_path};

/// The headers of a C library.
#[derive(Clone, Debug)]
pub struct Headers {
    includes: String,
    folders: Vec<PathBuf>,
}

/// A shared object that was compiled for a test, and is open.
#[derive(Debug)]
struct Compiled {
    folder: TempDir,
    object: SharedObject,
}

impl Compiled {
    fn address(&self, name: &str) -> *mut u64 {
        let symbol = self.object.symbol(name, None);
        symbol.unwrap_or_else(|| panic!("the probe has no {name}")).as_ptr().cast()
    }
}

const OBJECT_NAME: &str = "probe.so";

impl Headers {
    /// Headers that pkg-config finds through `packages`.
    pub fn installed(packages: &[&str], headers: &[&str]) -> Self {
        let folders = packages.iter().flat_map(|package| {
            let found =
                pkg_config::Config::new().cargo_metadata(false).env_metadata(false).probe(package);
            found.unwrap_or_else(|error| panic!("{error}")).include_paths
        });
        Self::in_folders(folders, headers)
    }

    /// Headers in the given folders, or in the compiler's own.
    pub fn in_folders(folders: impl IntoIterator<Item = PathBuf>, headers: &[&str]) -> Self {
        let includes = headers.iter().map(|header| format!("#include <{header}>\n")).collect();
        Self { includes, folders: folders.into_iter().collect() }
    }

    fn compile(&self, sources: &[&str]) -> Compiled {
        let folder = tempfile::tempdir().expect("a temporary folder");
        let target = format!("{}-unknown-linux-gnu", std::env::consts::ARCH);
        let mut build = cc::Build::new();
        build.target(&target).host(&target).opt_level(0).debug(false).warnings(false);
        let mut command = build.cargo_metadata(false).get_compiler().to_command();
        for (index, source) in sources.iter().enumerate() {
            let path = folder.path().join(format!("probe{index}.c"));
            fs::write(&path, source).expect("room for the probe's source");
            command.arg(path);
        }
        // The compiler searches `/usr/include` itself, after a cross compiler's own C library.
        for include in self.folders.iter().filter(|path| path.as_os_str() != "/usr/include") {
            command.arg("-I").arg(include);
        }
        let path = folder.path().join(OBJECT_NAME);
        // Assertions in a header would look at what spies never fill in.
        command.args(["-DNDEBUG", "-shared", "-Wl,-Bsymbolic", "-o"]).arg(&path);
        let output = command.output().expect("a C compiler");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let origin = Origin { soname: OBJECT_NAME, package: "what the probe calls" };
        // SAFETY: the probe has no initialisers.
        let object = unsafe { SharedObject::open(path.as_os_str(), origin) };
        Compiled { folder, object: object.unwrap_or_else(|error| panic!("{error}")) }
    }

    /// Evaluates integer C expressions. Negative values wrap.
    pub fn evaluate(&self, expressions: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<u64> {
        let mut source = format!("#include <stddef.h>\n{}", self.includes);
        source += "void probe_values(unsigned long long *out) {\n";
        let mut values = Vec::new();
        for expression in expressions {
            let _ = writeln!(source, "*out++ = (unsigned long long)({});", expression.as_ref());
            values.push(0);
        }
        let compiled = self.compile(&[&(source + "}\n")]);
        // SAFETY: the function has this type, and writes one value for each expression.
        unsafe {
            let fill: unsafe extern "C" fn(*mut u64) =
                std::mem::transmute(compiled.address("probe_values"));
            fill(values.as_mut_ptr());
        }
        values
    }

    /// A line for each size, alignment, offset or constant on which C and Rust disagree.
    pub fn differences(&self, records: &[Record], constants: &[(&str, i128)]) -> Vec<String> {
        let mut facts: Vec<(String, u64)> =
            constants.iter().map(|&(name, value)| (name.to_owned(), value as u64)).collect();
        for Record { c_type, size, align, fields } in records {
            facts.push((format!("sizeof({c_type})"), *size as u64));
            facts.push((format!("_Alignof({c_type})"), *align as u64));
            facts.extend(fields.iter().map(|&(path, offset)| {
                (format!("offsetof({c_type}, {})", c_field_path(path)), offset as u64)
            }));
        }
        let in_c = self.evaluate(facts.iter().map(|(expression, _)| expression));
        (facts.iter().zip(in_c))
            .filter(|((_, rust), c)| rust != c)
            .map(|((expression, rust), c)| format!("{expression} is {c} in C and {rust} in Rust"))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_wrong_facts_are_reported() {
        let fields = &[("iov_base", 0), ("iov_len", 4)];
        let record = Record { c_type: "struct iovec", size: 16, align: 8, fields };
        let headers = Headers::in_folders([], &["sys/uio.h", "errno.h", "stdio.h"]);
        assert_eq!(
            headers.differences(&[record], &[("EOF", -1), ("EPERM", 2)]),
            [
                "EPERM is 1 in C and 2 in Rust",
                "offsetof(struct iovec, iov_len) is 8 in C and 4 in Rust"
            ]
        );
    }
}
