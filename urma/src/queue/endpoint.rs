//! What jetties and send queues have in common: a handle, and all that must outlive it.

use std::sync::Arc;
use std::time::Duration;

use verbs_core::provider::{Connection, Room, Route};

use super::group::Membership;
use super::jfr::Jfr;
use super::listing::Listing;
use super::settings::SendSettings;
use super::teardown::{Report, Spare};
use super::with_fresh_number;
use crate::call::Raw;
use crate::completion::{Claim, Side};
use crate::doorbell::Doorbell;
use crate::event::{Role, Subject};
use crate::send::{Limits, Sender};
use crate::target::ImportedJetty;
use crate::{CompletionQueueHandle, ConnectionId, Library, Result, TransportMode, sys};

#[derive(Clone, Copy)]
pub(crate) enum Handle {
    Jetty(Raw<sys::urma_jetty_t>),
    Jfs(Raw<sys::urma_jfs_t>),
}

impl Handle {
    /// # Safety
    ///
    /// It must complete on `queue`.
    pub unsafe fn doorbell(self, queue: &CompletionQueueHandle) -> Doorbell<sys::urma_jfs_wr_t> {
        let functions = queue.context().library().functions();
        // SAFETY: both entries are required, and the rest is passed on from the caller.
        unsafe {
            match self {
                Self::Jetty(raw) => {
                    let post = functions.urma_post_jetty_send_wr;
                    Doorbell::new("urma_post_jetty_send_wr", post, raw.get(), queue)
                }
                Self::Jfs(raw) => {
                    Doorbell::new("urma_post_jfs_wr", functions.urma_post_jfs_wr, raw.get(), queue)
                }
            }
        }
    }

    /// # Safety
    ///
    /// The handle must be live.
    unsafe fn id(self) -> sys::urma_jetty_id_t {
        // SAFETY: passed on from the caller. An id never changes.
        unsafe {
            match self {
                Self::Jetty(raw) => (*raw.get()).jetty_id,
                Self::Jfs(raw) => (*raw.get()).jfs_id,
            }
        }
    }

    /// A send queue receives nothing, so no table lists it.
    pub(super) fn listing(self, number: u32) -> Option<Listing> {
        matches!(self, Self::Jetty(_)).then_some(Listing::Jetty(number))
    }
}

/// It has no `Drop`: it ends through `tear_down`, or as a [`Spare`].
pub(crate) struct Endpoint {
    pub handle: Handle,
    pub id: sys::urma_jetty_id_t,
    pub connection: Arc<Connection>,
    pub queue: CompletionQueueHandle,
    pub bound: Option<Arc<ImportedJetty>>,
    /// The target that plain sends need not keep one by one.
    pub usual: Option<Arc<ImportedJetty>>,
    pub jfr: Option<Arc<Jfr>>,
    /// The first is the send side's, which the marker comes to.
    pub(super) routes: Vec<Route>,
    pub(super) claims: Vec<Claim>,
    pub(super) subject: Option<Subject>,
    pub(super) drain_timeout: Duration,
    pub(super) report: Option<Arc<Report>>,
    _membership: Option<Membership>,
    _marker_room: Option<Room>,
}

/// What an endpoint is made from.
pub(super) struct Plan<'a> {
    pub queue: &'a CompletionQueueHandle,
    pub mode: TransportMode,
    pub settings: SendSettings,
    pub connection: Connection,
    /// A jetty's JFR, and whether other jetties may use it too.
    pub jfr: Option<(Arc<Jfr>, bool)>,
}

impl Plan<'_> {
    /// `create` must give a new handle that uses the plan's queues.
    pub fn build(
        self,
        mut create: impl FnMut() -> Result<(Handle, Option<Membership>)>,
    ) -> Result<Sender> {
        let Self { queue, mode, settings, connection, jfr } = self;
        let (context, ledger, connection) =
            (queue.context(), &queue.0.ledger, Arc::new(connection));
        let requests = ledger.open_queue(settings.for_ledger(context, connection.id()))?;
        let marker_room = ledger.reserve(1)?;
        let mut endpoint = with_fresh_number(|| {
            let ((handle, id, membership), is_listed) =
                context.create_listed(jfr.is_some(), || {
                    let (handle, membership) = create()?;
                    // SAFETY: the handle is new.
                    let id = unsafe { handle.id() };
                    Ok(((handle, id, membership), handle.listing(id.id)))
                })?;
            let mut spare = Spare::new(Endpoint {
                handle,
                id,
                connection: connection.clone(),
                queue: queue.clone(),
                bound: None,
                usual: None,
                jfr: jfr.as_ref().map(|(jfr, _)| jfr.clone()),
                routes: Vec::new(),
                claims: Vec::new(),
                subject: None,
                drain_timeout: settings.drain_timeout,
                report: None,
                _membership: membership,
                _marker_room: None,
            });
            let shares_jfr = jfr.as_ref().is_some_and(|&(_, is_shared)| is_shared);
            let is_usable = is_listed && spare.open_routes(shares_jfr)?;
            Ok(if is_usable { Ok(spare.into_inner()) } else { Err(spare) })
        })?;

        let number = endpoint.id.id;
        requests.set_number(number);
        endpoint._marker_room = Some(marker_room);
        endpoint.claims = endpoint.queues().map(|queue| Claim::new(queue, number)).into();
        endpoint.subject = Some(match endpoint.handle {
            Handle::Jetty(raw) => Subject::new(context, raw.get(), Role::Whole, connection.id()),
            Handle::Jfs(raw) => Subject::new(context, raw.get(), Role::Whole, connection.id()),
        });
        Ok(Sender::new(requests, endpoint, Limits::new(context, mode, settings.max_inline_data)))
    }
}

impl Endpoint {
    pub fn connection(&self) -> ConnectionId {
        self.connection.id()
    }

    pub fn library(&self) -> &Library {
        self.queue.context().library()
    }

    /// Where its sends complete, and where its receives do.
    pub fn queues(&self) -> [&CompletionQueueHandle; 2] {
        [&self.queue, self.jfr.as_ref().map_or(&self.queue, |jfr| &jfr.queue)]
    }

    /// Gives `false` if a predecessor still has the number.
    pub(super) fn open_routes(&mut self, shares_jfr: bool) -> Result<bool> {
        let [sends, receives] = self.queues().map(|queue| queue.0.ledger.clone());
        let side = if self.jfr.is_some() { Side::JettySend } else { Side::SendQueue };
        let receive_side = shares_jfr.then_some((receives, Side::JettyReceive));
        for (ledger, side) in [(sends, side)].into_iter().chain(receive_side) {
            match ledger.open_route(side.route(self.id.id), self.connection(), None)? {
                Some(route) => self.routes.push(route),
                None => return Ok(false),
            }
        }
        Ok(true)
    }
}
