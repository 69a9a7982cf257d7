//! Builds the relocatable folder of stand-in libraries.
//!
//! A cdylib cannot version its symbols, and the libraries in one process must share one engine. So
//! the engine is one cdylib, and each stand-in is a thin C library that forwards to it.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::shell::{Result, cargo, run, workspace_root};

const ENGINE: &str = "librdma_mock_engine.so";

/// The C source and the version script for a list of symbols.
fn translate(library: &str, symbols: &str) -> Result<(String, String)> {
    let mut source = format!("#define LIBRARY \"{library}\"\n");
    writeln!(source, "#define MOST_SYMBOLS {}", symbols.split_whitespace().count())?;
    writeln!(source, "#include \"forward.h\"")?;
    let mut versions = BTreeSet::new();
    let (mut version, mut kind) = ("", None);
    let lines = symbols.lines().filter(|line| !line.starts_with('#'));
    for (index, word) in lines.flat_map(str::split_whitespace).enumerate() {
        if word.starts_with('@') {
            version = word;
            versions.insert(word.trim_start_matches('@'));
        } else if let Some(inner) = word.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
            kind = Some(inner);
        } else {
            let symbol =
                if version.is_empty() { word.to_owned() } else { format!("export_{index}") };
            // An outdated version has other records, so the engine must not take it for the current.
            let is_current = version.is_empty() || version.starts_with("@@");
            let name = if is_current { word.to_owned() } else { format!("{word}{version}") };
            match kind.ok_or_else(|| format!("{library}: {word} comes before any [kind]"))? {
                "data" => writeln!(source, "DATA({symbol})"),
                "ignored" => writeln!(source, "IGNORED({symbol})"),
                "waits" => writeln!(source, "WAITS({symbol}, \"{name}\")"),
                failure => writeln!(source, "FUNCTION({symbol}, \"{name}\", {failure})"),
            }?;
            if !version.is_empty() {
                writeln!(source, "__asm__(\".symver {symbol}, {word}{version}\");")?;
            }
        }
    }
    let script = match versions.is_empty() {
        true => "{ local: export_*; };".to_owned(),
        false => {
            versions.iter().map(|version| format!("{version} {{ local: export_*; }};\n")).collect()
        }
    };
    Ok((source, script))
}

fn link(list: &Path, scratch: &Path, lib: &Path) -> Result<()> {
    let library =
        list.file_stem().and_then(|stem| stem.to_str()).ok_or("an unreadable file name")?;
    let (source, script) = translate(library, &fs::read_to_string(list)?)?;
    let [source_path, script_path] =
        ["c", "map"].map(|end| scratch.join(format!("{library}.{end}")));
    fs::write(&source_path, source)?;
    fs::write(&script_path, script)?;
    run(Command::new(std::env::var_os("CC").unwrap_or_else(|| "cc".into()))
        .args(["-shared", "-fPIC", "-O1", "-Wall", "-pthread", "-I"])
        .args([workspace_root().join("stand-ins/src"), source_path, lib.join(ENGINE)])
        .args(["-Xlinker", "--version-script", "-Xlinker"])
        .arg(script_path)
        .arg(format!("-Wl,-soname,{library},-rpath,$ORIGIN,-z,defs,-z,nodelete"))
        .arg("-o")
        .arg(lib.join(library)))
}

/// Replaces the file rather than its contents, which a running program may have mapped.
fn install(from: &Path, to: &Path) -> Result<()> {
    _ = fs::remove_file(to);
    fs::copy(from, to).map_err(|error| format!("cannot write {}: {error}", to.display()))?;
    Ok(())
}

pub fn dist(folder: &Path, debug: bool) -> Result<()> {
    let folder = std::path::absolute(folder)?;
    let (bin, lib) = (folder.join("bin"), folder.join("lib"));
    let target = std::env::var_os("CARGO_TARGET_DIR").map(PathBuf::from);
    let target = std::path::absolute(target.unwrap_or_else(|| workspace_root().join("target")))?;
    let built = target.join(if debug { "debug" } else { "release" });
    let scratch = built.join("stand-ins");
    for needed in [&bin, &lib, &scratch] {
        fs::create_dir_all(needed)
            .map_err(|error| format!("cannot create {}: {error}", needed.display()))?;
    }
    run(cargo()
        .args(["build", "--package", "rdma-stand-ins", "--target-dir"])
        .arg(&target)
        .args((!debug).then_some("--release")))?;
    install(&built.join("rdma-mock"), &bin.join("rdma-mock"))?;
    install(&built.join(ENGINE), &lib.join(ENGINE))?;
    for list in fs::read_dir(workspace_root().join("stand-ins/symbols"))? {
        link(&list?.path(), &scratch, &lib)?;
    }
    Ok(())
}
