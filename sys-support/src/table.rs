//! The macro that declares a C library's table of functions.

/// Declares a table of C functions and a cloneable handle that calls through it.
///
/// A `required` function is checked when the handle is made, and its method returns what C returns.
/// An `optional` one's method returns `Err` if the library lacks it. `= "VERSION"` pins a symbol
/// version. `state` is a `Default` value that all clones of one handle share.
///
/// ```
/// use std::ffi::c_int;
///
/// rdma_sys_support::function_table! {
///     /// The C library.
///     pub struct Library;
///     /// Its functions.
///     pub struct Functions;
///     origin = ("libc.so.6", "libc6");
///     state = ();
///     required { fn abs(value: c_int) -> c_int; }
///     optional { fn no_such_function(); }
/// }
///
/// // SAFETY: the declarations match the C library's.
/// unsafe {
///     let library = Library::load_from("libc.so.6")?;
///     assert_eq!(library.abs(-3), 3);
///     assert!(library.functions().address_of("abs").is_some());
///     assert!(library.no_such_function().unwrap_err().to_string().contains("libc6"));
/// }
/// # Ok::<(), rdma_sys_support::LoadError>(())
/// ```
#[macro_export]
macro_rules! function_table {
    (
        $(#[$library_meta:meta])* pub struct $library:ident;
        $(#[$table_meta:meta])* pub struct $table:ident;
        origin = ($soname:expr, $package:expr);
        state = $state:ty;
        required { $(
            $(#[$r_meta:meta])*
            fn $r:ident($($r_arg:ident: $r_ty:ty),* $(,)?) $(-> $r_ret:ty)? $(= $r_version:literal)?;
        )* }
        optional { $(
            $(#[$o_meta:meta])*
            fn $o:ident($($o_arg:ident: $o_ty:ty),* $(,)?) $(-> $o_ret:ty)? $(= $o_version:literal)?;
        )* }
    ) => {
        $(#[$table_meta])*
        #[derive(Clone, Copy, Debug, Default)]
        #[non_exhaustive]
        #[allow(clippy::type_complexity)]
        pub struct $table {
            $(
                #[doc = concat!("`", stringify!($r), "`, which every library must have.")]
                pub $r: Option<unsafe extern "C" fn($($r_ty),*) $(-> $r_ret)?>,
            )*
            $(
                #[doc = concat!("`", stringify!($o), "`, which a library may lack.")]
                pub $o: Option<unsafe extern "C" fn($($o_ty),*) $(-> $o_ret)?>,
            )*
        }

        impl $table {
            /// The address of the function with this C name, if the table has it.
            pub fn address_of(&self, name: &str) -> Option<*const ::std::ffi::c_void> {
                match name {
                    $(stringify!($r) => self.$r.map(|function| function as _),)*
                    $(stringify!($o) => self.$o.map(|function| function as _),)*
                    _ => None,
                }
            }
        }

        $(#[$library_meta])*
        #[derive(Clone)]
        pub struct $library(
            ::std::sync::Arc<($table, $state, Box<dyn ::std::any::Any + Send + Sync>)>,
        );

        impl ::std::fmt::Debug for $library {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                f.debug_tuple(stringify!($library)).field(&$soname).finish()
            }
        }

        #[allow(clippy::too_many_arguments, clippy::missing_safety_doc, clippy::unused_unit)]
        impl $library {
            const ORIGIN: $crate::Origin = $crate::Origin { soname: $soname, package: $package };

            /// Opens the library at a soname or path. It is never unloaded.
            ///
            /// # Safety
            ///
            /// The file must be a build of the library that this table describes.
            pub unsafe fn load_from(
                name: impl AsRef<::std::ffi::OsStr>,
            ) -> Result<Self, $crate::LoadError> {
                // SAFETY: the caller vouches for the file, so each symbol has its declared type. A
                // nullable pointer and an optional function pointer have the same layout.
                #[allow(clippy::missing_transmute_annotations)]
                unsafe {
                    let object = $crate::SharedObject::open(name.as_ref(), Self::ORIGIN)?;
                    let functions = $table {
                        $($r: ::std::mem::transmute(
                            object.symbol(stringify!($r), None $(.or(Some($r_version)))?),
                        ),)*
                        $($o: ::std::mem::transmute(
                            object.symbol(stringify!($o), None $(.or(Some($o_version)))?),
                        ),)*
                    };
                    Self::from_functions(functions, ())
                }
            }

            /// Makes a library from a table of functions and an owner that it keeps alive.
            ///
            /// # Safety
            ///
            /// While `owner` lives, each function must behave as its C namesake does, from any thread.
            pub unsafe fn from_functions(
                functions: $table,
                owner: impl ::std::any::Any + Send + Sync,
            ) -> Result<Self, $crate::LoadError> {
                $(if functions.$r.is_none() {
                    return Err(Self::ORIGIN.missing(stringify!($r)));
                })*
                Ok(Self(::std::sync::Arc::new((functions, Default::default(), Box::new(owner)))))
            }

            /// The table. Its functions stay callable while this library or a clone of it lives.
            #[inline]
            pub fn functions(&self) -> &$table {
                &self.0.0
            }

            /// Whether both are clones of one library.
            pub fn is_same(&self, other: &Self) -> bool {
                ::std::sync::Arc::ptr_eq(&self.0, &other.0)
            }

            #[allow(dead_code)]
            pub(crate) fn state(&self) -> &$state {
                &self.0.1
            }

            $(
                #[doc = concat!("Calls `", stringify!($r), "`, under its C contract.")]
                $(#[$r_meta])*
                #[inline]
                pub unsafe fn $r(&self, $($r_arg: $r_ty),*) $(-> $r_ret)? {
                    // SAFETY: `from_functions` saw the entry, and the caller keeps the C contract.
                    unsafe { self.0.0.$r.unwrap_unchecked()($($r_arg),*) }
                }
            )*
            $(
                #[doc = concat!("Calls `", stringify!($o), "`, under its C contract, if the library has it.")]
                $(#[$o_meta])*
                #[inline]
                #[allow(unused_parens)]
                pub unsafe fn $o(&self, $($o_arg: $o_ty),*) -> Result<($($o_ret)?), $crate::LoadError> {
                    let function = self.0.0.$o.ok_or_else(|| Self::ORIGIN.missing(stringify!($o)))?;
                    // SAFETY: the caller keeps the C contract.
                    Ok(unsafe { function($($o_arg),*) })
                }
            )*
        }
    };
}
