//! The thread that serves other processes and timers. It starts when it is first needed, and
//! sleeps until there is something to do.

use std::sync::{Arc, Weak};

use super::state::State;
use super::{Manager, Outcome};
use crate::engine::os::{self, Bell};

/// Ends the thread when it is dropped.
pub(super) struct Service(Arc<Bell>);

impl Drop for Service {
    fn drop(&mut self) {
        self.0.ring();
    }
}

impl State {
    /// The bell that makes the thread look again at the sockets and timers.
    pub fn service(&mut self) -> Outcome<Arc<Bell>> {
        if let Some(Service(bell)) = &self.service {
            return Ok(bell.clone());
        }
        let bell = Arc::new(Bell::new().map_err(os::errno_of)?);
        let (manager, shared) = (self.owner.clone(), bell.clone());
        os::spawn("rdma-mock-cm", move || while turn(&manager, &shared).is_some() {})
            .map_err(os::errno_of)?;
        self.service = Some(Service(bell.clone()));
        Ok(bell)
    }

    /// Does what is due, and gives the descriptors to wait for.
    fn attend(&mut self) -> Vec<libc::pollfd> {
        for (link, news) in self.exchange.as_mut().map(|it| it.pump()).unwrap_or_default() {
            match news {
                Some(message) => self.receive(Some(link), message),
                None => self.lose(link),
            }
        }
        self.expire();
        self.exchange.as_ref().map(|exchange| exchange.interests()).unwrap_or_default()
    }
}

fn turn(manager: &Weak<Manager>, bell: &Bell) -> Option<()> {
    bell.silence();
    let mut interests = manager.upgrade()?.state().attend();
    interests.push(os::readable(bell.fd()));
    _ = os::poll(&mut interests, None);
    Some(())
}
