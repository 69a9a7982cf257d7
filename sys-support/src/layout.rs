//! Pinning the layout of C records, and listing what the header probe compares.

/// A record's layout, as Rust has it.
#[derive(Clone, Copy, Debug)]
pub struct Record {
    /// The type as C spells it, such as `struct ibv_wc`.
    pub c_type: &'static str,
    /// Its size in bytes.
    pub size: usize,
    /// Its alignment in bytes.
    pub align: usize,
    /// Each field's Rust path and offset.
    pub fields: &'static [(&'static str, usize)],
}

/// The C spelling of a Rust field path: without bindgen's names for unnamed members, and with
/// Rust's keywords unescaped.
pub fn c_field_path(rust_path: &str) -> String {
    let segments = rust_path.split('.').map(str::trim);
    let named = segments.filter(|segment| !segment.starts_with("__bindgen_anon_"));
    let unescaped = named.map(|segment| match segment.strip_suffix('_') {
        Some(word @ ("type" | "ref" | "match" | "gen" | "priv" | "mod" | "in" | "final")) => word,
        _ => segment.trim_start_matches("r#"),
    });
    unescaped.collect::<Vec<_>>().join(".")
}

/// Asserts sizes, alignments and offsets at compile time, and lists them as `RECORDS`.
///
/// ```
/// #[repr(C)]
/// struct pair { first: u8, second: u32 }
///
/// rdma_sys_support::layouts! {
///     pair = "struct pair", size 8, align 4 { first: 0, second: 4, }
/// }
/// assert_eq!(RECORDS[0].fields[1], ("second", 4));
/// ```
#[macro_export]
macro_rules! layouts {
    ($(
        $(#[$condition:meta])*
        $record:ty = $c_type:literal, size $size:literal, align $align:literal {
            $($($field:ident).+: $offset:literal),* $(,)?
        }
    )*) => {
        $(
            $(#[$condition])*
            $crate::const_assert!(
                size_of::<$record>() == $size && align_of::<$record>() == $align
                $(&& ::std::mem::offset_of!($record, $($field).+) == $offset)*
            );
        )*

        #[allow(dead_code)]
        pub(crate) const RECORDS: &[$crate::Record] = &[$(
            $(#[$condition])*
            $crate::Record {
                c_type: $c_type,
                size: $size,
                align: $align,
                fields: &[$((stringify!($($field).+), $offset)),*],
            },
        )*];
    };
}

/// Lists integer constants as `CONSTANTS`: each one's C name beside its Rust value.
#[macro_export]
macro_rules! constants {
    ($($name:ident = $value:expr),* $(,)?) => {
        pub(crate) const CONSTANTS: &[(&str, i128)] = &[$((stringify!($name), $value as i128)),*];
    };
}
