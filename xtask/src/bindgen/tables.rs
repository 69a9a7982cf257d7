//! Turns C prototypes into `function_table!` invocations.

use quote::ToTokens;
use syn::{FnArg, ForeignItem, Item, ReturnType, Signature};

use crate::spec::shorten;

#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    Required,
    Optional,
}

pub struct Table {
    /// The invocation's lines up to `required`.
    pub head: &'static str,
    /// Whether a function belongs to this table, and how.
    pub need: fn(&str) -> Option<Need>,
}

fn text<T: ToTokens>(tokens: &T) -> String {
    shorten(&tokens.to_token_stream().to_string()).replace("* ", "*").replace(" :", ":")
}

fn prototype(signature: &Signature) -> String {
    let mut parameters: Vec<String> = signature.inputs.iter().map(text::<FnArg>).collect();
    let mut note = "";
    if signature.variadic.is_some() {
        // Both calling conventions pass a variadic integer or pointer as they pass a named one.
        note = "        ///\n        /// `argument` stands for the variadic part.\n";
        parameters.push("argument: c_long".to_owned());
    }
    let result = match &signature.output {
        ReturnType::Default => String::new(),
        ReturnType::Type(_, result) => format!(" -> {}", text(result)),
    };
    let name = &signature.ident;
    let line = format!("        fn {name}({}){result};\n", parameters.join(", "));
    if line.len() <= 100 {
        return format!("{note}{line}");
    }
    let parameters: String = parameters.iter().map(|it| format!("            {it},\n")).collect();
    format!("{note}        fn {name}(\n{parameters}        ){result};\n")
}

pub fn render(tables: &[Table], blocks: &[Item]) -> String {
    let signatures: Vec<&Signature> = (blocks.iter())
        .filter_map(
            |item| if let Item::ForeignMod(block) = item { Some(&block.items) } else { None },
        )
        .flatten()
        .filter_map(|item| if let ForeignItem::Fn(it) = item { Some(&it.sig) } else { None })
        .collect();
    let mut output = "use super::types::*;\n".to_owned();
    for table in tables {
        output += "\nrdma_sys_support::function_table! {\n";
        output.extend(table.head.lines().map(|line| format!("    {line}\n")));
        for (keyword, need) in [("required", Need::Required), ("optional", Need::Optional)] {
            output += &format!("    {keyword} {{\n");
            let wanted = |it: &&&Signature| (table.need)(&it.ident.to_string()) == Some(need);
            output.extend(signatures.iter().filter(wanted).map(|it| prototype(it)));
            output += "    }\n";
        }
        output += "}\n";
    }
    output
}
