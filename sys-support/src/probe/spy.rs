//! Running a header's inline function and its port against the same recording callees.

use std::cell::Cell;
use std::ffi::c_void;
use std::fmt::Write;
use std::path::PathBuf;

use super::{Compiled, Headers, OBJECT_NAME};

const ARGUMENTS: usize = 16;
const SPIES: usize = 256;
const LOG_ENTRIES: usize = 64;

/// One call that reached a spy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    /// Tells the spies apart.
    pub callee: u64,
    /// The arguments' low halves: the rest of a narrow argument's register is undefined.
    pub arguments: Vec<u32>,
}

/// Compiled inline functions, and callees that record their integer and pointer arguments.
#[derive(Debug)]
pub struct Spy {
    compiled: Compiled,
    handed_out: Cell<usize>,
}

fn recorders(exports: &[&str]) -> String {
    let names = (0..ARGUMENTS).map(|n| format!("a{n}")).collect::<Vec<_>>();
    let (parameters, arguments) = (names.join(", long "), names.join(", "));
    let mut source = format!(
        "struct call {{ long words[1 + {ARGUMENTS}]; }} spy_log[{LOG_ENTRIES}];\n\
         long spy_calls, spy_result;\n\
         #define SPY(name, id) long name(long {parameters}) {{ \\\n\
         if (spy_calls < {LOG_ENTRIES}) spy_log[spy_calls++] = (struct call){{{{id, {arguments}}}}}; \\\n\
         return spy_result; }}\n"
    );
    let spies = (0..SPIES).map(|n| format!("spy_{n}"));
    for (id, name) in spies.chain(exports.iter().map(|&name| name.to_owned())).enumerate() {
        let _ = writeln!(source, "SPY({name}, {id})");
    }
    source
}

impl Headers {
    /// Compiles the functions `inlines`, of the headers or of `source`, and a spy under each name of
    /// `exports`. These must cover what the inline functions call in the library.
    pub fn spy(&self, inlines: &[&str], exports: &[&str], source: &str) -> Spy {
        let mut source = format!("{}{source}\n", self.includes);
        for name in inlines {
            let _ = writeln!(source, "void *inline_{name} = (void *){name};");
        }
        Spy { compiled: self.compile(&[&source, &recorders(exports)]), handed_out: Cell::new(0) }
    }
}

impl Spy {
    /// The shared object, for a `load_from` whose functions should be the spies of `exports`.
    pub fn path(&self) -> PathBuf {
        self.compiled.folder.path().join(OBJECT_NAME)
    }

    /// The address of a compiled inline function.
    pub fn inline(&self, name: &str) -> *const c_void {
        // SAFETY: the symbol is a pointer variable.
        unsafe { self.compiled.address(&format!("inline_{name}")).cast::<*const c_void>().read() }
    }

    /// Points every word of `table` at a spy of its own. Set the fields that are data afterwards.
    ///
    /// # Safety
    ///
    /// `T` must be aligned like a pointer, and valid with any address in each word.
    pub unsafe fn fill<T>(&self, table: &mut T) {
        let words = std::ptr::from_mut(table).cast::<*mut u64>();
        for index in 0..size_of::<T>() / size_of::<usize>() {
            let spy = self.handed_out.replace(self.handed_out.get() + 1);
            // SAFETY: the word is inside `table`, which may hold any address there.
            unsafe { words.add(index).write(self.compiled.address(&format!("spy_{spy}"))) }
        }
    }

    /// Sets what every spy returns.
    pub fn set_result(&self, result: u64) {
        // SAFETY: the symbol is a `long`, and `Spy` is not shared between threads.
        unsafe { self.compiled.address("spy_result").write(result) }
    }

    /// Runs `action`, and gives its result, the `errno` that it set, and the calls that it made,
    /// each with its first `arguments` arguments.
    pub fn watch<T>(&self, arguments: usize, action: impl FnOnce() -> T) -> (T, i32, Vec<Call>) {
        let (count, log) = (self.compiled.address("spy_calls"), self.compiled.address("spy_log"));
        // SAFETY: the symbols are a `long` and an array of as many entries as it counts.
        unsafe {
            count.write(0);
            let (result, errno) = crate::errno::capture(action);
            let log =
                std::slice::from_raw_parts(log.cast::<[u64; 1 + ARGUMENTS]>(), *count as usize);
            let calls = log.iter().map(|entry| Call {
                callee: entry[0],
                arguments: entry[1..=arguments].iter().map(|&word| word as u32).collect(),
            });
            (result, errno, calls.collect())
        }
    }
}

/// Asserts that a port and the C function of its name give the same result and `errno`, and make
/// the same calls. Gives those calls. Use it in an `unsafe` block.
///
/// `assert_same!(spy, port(a, b))` compares as many of the callee's arguments as the port has.
/// `assert_same!(spy, c_name(a, b), compare 3, |a, b| library.port(a, b))` says how many, and what
/// the port is.
#[macro_export]
macro_rules! assert_same {
    ($spy:expr, $name:ident($($argument:expr),*)) => {
        $crate::assert_same!(
            $spy, $name($($argument),*), compare [$(stringify!($argument)),*].len(), $name
        )
    };
    ($spy:expr, $name:ident($($argument:expr),*), compare $count:expr, $port:expr) => {
        $crate::compare_calls!($spy, $name, $count, $port, [], $($argument,)*)
    };
}

/// Evaluates each argument once, so that the port's parameter types become the C function's.
#[doc(hidden)]
#[macro_export]
macro_rules! compare_calls {
    (@inferred $bound:ident) => { _ };
    ($spy:expr, $name:ident, $count:expr, $port:expr, [$($bound:ident)*], $next:expr, $($rest:tt)*) => {{
        let value = $next;
        $crate::compare_calls!($spy, $name, $count, $port, [$($bound)* value], $($rest)*)
    }};
    ($spy:expr, $name:ident, $count:expr, $port:expr, [$($bound:ident)*],) => {{
        #[allow(clippy::missing_transmute_annotations)]
        let in_c: unsafe extern "C" fn($($crate::compare_calls!(@inferred $bound)),*) -> _ =
            ::std::mem::transmute($spy.inline(stringify!($name)));
        #[allow(clippy::redundant_closure_call)]
        let [rust, c] =
            [$spy.watch($count, || $port($($bound),*)), $spy.watch($count, || in_c($($bound),*))];
        assert_eq!(rust, c, "{} differs in Rust (left) and C (right)", stringify!($name));
        c.2
    }};
}
