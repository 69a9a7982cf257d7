//! Running the command as a child that behaves as if it were this process.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus};

use libc::{SIGCHLD, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};

/// Runs `command` to its end. It gets the signals sent to this process, and dies if this one does.
pub fn supervise(command: &mut Command) -> io::Result<ExitStatus> {
    // SAFETY: the sets are initialised before they are read, and the calls between fork and exec
    // are async-signal-safe.
    unsafe {
        let (mut watched, mut before) = std::mem::zeroed();
        libc::sigemptyset(&mut watched);
        for signal in [SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2] {
            libc::sigaddset(&mut watched, signal);
        }
        // If it were inherited as ignored, the child's status would be thrown away.
        libc::signal(SIGCHLD, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_BLOCK, &watched, &mut before);
        let parent = libc::getpid();
        command.pre_exec(move || {
            libc::sigprocmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
            libc::prctl(libc::PR_SET_PDEATHSIG, SIGKILL);
            if libc::getppid() == parent { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
        });
        let mut child = command.spawn()?;
        loop {
            let mut details = std::mem::zeroed();
            let signal = libc::sigwaitinfo(&watched, &mut details);
            if let Some(status) = child.try_wait()? {
                return Ok(status);
            }
            // A terminal has sent its signal to the child already.
            if signal > 0 && signal != SIGCHLD && details.si_code != libc::SI_KERNEL {
                libc::kill(child.id() as libc::pid_t, signal);
            }
        }
    }
}
