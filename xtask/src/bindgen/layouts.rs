//! Lists every record's layout as clang sees it, and every constant for the header probe.

use std::collections::HashMap;

use quote::ToTokens;
use syn::{Fields, FieldsNamed, ImplItem, Item};

use crate::Result;
use crate::spec::{Arch, Spec};

/// How bindgen marks the name of a type that has none in C.
const UNNAMED_TYPE: &str = "_bindgen_ty_";

/// A record's name, C keyword and fields. Opaque types and bindgen's helpers are not records.
fn record(item: &Item) -> Option<(String, &'static str, &FieldsNamed)> {
    let (name, keyword, fields) = match item {
        Item::Union(it) => (&it.ident, "union", &it.fields),
        Item::Struct(it) if it.generics.params.is_empty() => match &it.fields {
            Fields::Named(fields) => (&it.ident, "struct", fields),
            _ => return None,
        },
        _ => return None,
    };
    let opaque = (fields.named.iter().flat_map(|field| &field.ident))
        .any(|name| name == "_unused" || name == "_address");
    (!opaque).then(|| (name.to_string(), keyword, fields))
}

/// The Rust path of each field, going into the nested types that C cannot name.
fn field_paths(fields: &FieldsNamed, unnamed: &HashMap<String, &FieldsNamed>) -> Vec<String> {
    let mut paths = Vec::new();
    for field in &fields.named {
        let name = field.ident.to_token_stream().to_string();
        if let Some(inner) = unnamed.get(&field.ty.to_token_stream().to_string()) {
            paths.extend(field_paths(inner, unnamed).iter().map(|path| format!("{name}.{path}")));
        } else if !name.starts_with("_bitfield") && !name.starts_with("__bindgen") {
            paths.push(name);
        }
    }
    paths
}

pub fn records(spec: &Spec, items: &[Item], arches: [Arch; 2]) -> Result<String> {
    let (unnamed, named): (Vec<_>, Vec<_>) =
        items.iter().filter_map(record).partition(|(name, ..)| name.contains(UNNAMED_TYPE));
    let unnamed = unnamed.into_iter().map(|(name, _, fields)| (name, fields)).collect();
    let named: Vec<_> = (named.into_iter())
        .map(|(name, keyword, fields)| (name, keyword, field_paths(fields, &unnamed)))
        .collect();

    let mut expressions = Vec::new();
    for (name, keyword, paths) in &named {
        expressions.push(format!("sizeof({keyword} {name})"));
        expressions.push(format!("_Alignof({keyword} {name})"));
        expressions.extend(paths.iter().map(|path| {
            format!(
                "__builtin_offsetof({keyword} {name}, {})",
                rdma_sys_support::c_field_path(path)
            )
        }));
    }
    let values = [spec.evaluate(arches[0], &expressions)?, spec.evaluate(arches[1], &expressions)?];

    let mut output = "use super::types::*;\n\nrdma_sys_support::layouts! {\n".to_owned();
    let mut next = 0;
    for (name, keyword, paths) in &named {
        let range = next..next + 2 + paths.len();
        next = range.end;
        let entries = values.each_ref().map(|all| entry(name, keyword, paths, &all[range.clone()]));
        if entries[0] == entries[1] {
            output += &entries[0];
            continue;
        }
        for (arch, entry) in arches.iter().zip(entries) {
            output += &format!("    #[cfg(target_arch = \"{}\")]\n{entry}", arch.0);
        }
    }
    Ok(output + "}\n")
}

fn entry(name: &str, keyword: &str, paths: &[String], values: &[u64]) -> String {
    let (size, align) = (values[0], values[1]);
    let mut text = format!("    {name} = \"{keyword} {name}\", size {size}, align {align} {{\n");
    let mut line = String::new();
    for (path, offset) in paths.iter().zip(&values[2..]) {
        let field = format!(" {path}: {offset},");
        if line.len() + field.len() > 92 {
            text += &format!("       {}\n", std::mem::take(&mut line));
        }
        line += &field;
    }
    format!("{text}       {line}\n    }}\n")
}

pub fn constants(items: &[Item]) -> String {
    let mut output = "use super::types::*;\n\nrdma_sys_support::constants! {\n".to_owned();
    for item in items {
        match item {
            Item::Const(it) => {
                let kind = it.ty.to_token_stream().to_string();
                let is_newtype = matches!(*it.expr, syn::Expr::Call(_));
                if !kind.starts_with('&') {
                    let inner = if is_newtype { ".0" } else { "" };
                    output += &format!("    {0} = {0}{inner},\n", it.ident);
                }
            }
            Item::Impl(block) => {
                let owner = block.self_ty.to_token_stream();
                for member in &block.items {
                    if let ImplItem::Const(it) = member {
                        output += &format!("    {0} = {owner}::{0}.0,\n", it.ident);
                    }
                }
            }
            _ => {}
        }
    }
    output + "}\n"
}
