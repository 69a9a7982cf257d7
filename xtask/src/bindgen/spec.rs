//! What to generate for a C library, and the bindgen settings that all libraries share.

use std::collections::HashMap;

use bindgen::callbacks::{DeriveTrait, ImplementsTrait, ParseCallbacks};
use bindgen::{Builder, EnumVariation, Formatter, RustEdition, RustTarget};
use quote::ToTokens;
use syn::Item;

use crate::Result;
use crate::tables::Table;

pub struct Spec {
    /// The crate's folder. Output goes to its `src/generated`.
    pub folder: &'static str,
    /// pkg-config's names for the libraries.
    pub packages: &'static [&'static str],
    pub headers: &'static [&'static str],
    /// Rust that opens `types.rs`. It brings in the C library's types, for the sibling files too.
    pub prelude: &'static str,
    /// Chooses the items. The choice is not recursive, so that system types come from `libc`.
    pub configure: fn(Builder) -> Builder,
    pub tables: &'static [Table],
}

#[derive(Clone, Copy)]
pub struct Arch(pub &'static str);

impl Arch {
    pub const ALL: [Self; 2] = [Self("x86_64"), Self("aarch64")];
}

/// Tells bindgen what the types that it does not generate implement.
#[derive(Debug)]
struct SystemTypes;

impl ParseCallbacks for SystemTypes {
    fn blocklisted_type_implements_trait(
        &self,
        name: &str,
        derive: DeriveTrait,
    ) -> Option<ImplementsTrait> {
        let name = name.trim_start_matches("const ");
        let scalar = name.ends_with("_t") && !name.starts_with("pthread_");
        let implemented = scalar || derive == DeriveTrait::Copy;
        Some(if implemented { ImplementsTrait::Yes } else { ImplementsTrait::No })
    }
}

impl Spec {
    fn builder(&self, arch: Arch, extra_source: &str) -> Result<Builder> {
        let mut source: String =
            self.headers.iter().map(|header| format!("#include <{header}>\n")).collect();
        source += extra_source;
        let mut builder = bindgen::builder()
            .header_contents("bindings.h", &source)
            .clang_arg(format!("--target={}-linux-gnu", arch.0))
            .clang_arg(format!("-isystem/usr/{}-linux-gnu/include", arch.0))
            .rust_target(RustTarget::stable(82, 0).map_err(|error| error.to_string())?)
            .rust_edition(RustEdition::Edition2021)
            .formatter(Formatter::None)
            .disable_header_comment()
            .generate_comments(false)
            .layout_tests(false);
        for package in self.packages {
            let found = pkg_config::Config::new()
                .cargo_metadata(false)
                .env_metadata(false)
                .probe(package)?;
            for path in found.include_paths {
                // After the system's folders, so that the host's C library cannot hide the target's.
                builder = builder.clang_arg(format!("-idirafter{}", path.display()));
            }
        }
        Ok(builder)
    }

    /// The library's items. They are the same on both architectures, as the layout checks prove.
    pub fn declarations(&self) -> Result<Vec<Item>> {
        let builder = self
            .builder(Arch::ALL[0], "")?
            .allowlist_recursively(false)
            .parse_callbacks(Box::new(SystemTypes))
            .default_enum_style(EnumVariation::NewType { is_bitfield: false, is_global: false })
            .prepend_enum_name(false)
            .derive_default(true);
        parse((self.configure)(builder))
    }

    /// Has clang evaluate constant C expressions for `arch`.
    pub fn evaluate(&self, arch: Arch, expressions: &[String]) -> Result<Vec<u64>> {
        let source: String = (expressions.iter().enumerate())
            .map(|(n, expression)| format!("static const unsigned fact_{n} = {expression};\n"))
            .collect();
        let mut values = HashMap::new();
        for item in parse(self.builder(arch, &source)?.allowlist_var("fact_[0-9]+"))? {
            if let Item::Const(fact) = item {
                let value: u64 = fact.expr.to_token_stream().to_string().parse()?;
                values.insert(fact.ident.to_string(), value);
            }
        }
        (expressions.iter().enumerate())
            .map(|(n, expression)| {
                let value = values.get(&format!("fact_{n}")).copied();
                value.ok_or_else(|| format!("clang cannot evaluate {expression}").into())
            })
            .collect()
    }
}

fn parse(builder: Builder) -> Result<Vec<Item>> {
    Ok(syn::parse_file(&builder.generate()?.to_string())?.items)
}

/// Drops the paths that bindgen puts before names which `libc` or the prelude provide.
pub fn shorten(tokens: &str) -> String {
    tokens.replace(":: std :: os :: raw :: ", "").replace(":: std :: option :: ", "")
}
