//! Registering memory.

use std::ffi::c_int;
use std::ptr::without_provenance_mut;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use efa_sys::*;
use verbs_core::provider::{
    DomainId, Hold, MemoryKind, RegisterRequest, Registered, Registrar, Registration, lock,
    random_u64,
};

use crate::device::Provider;
use crate::domain::DomainCore;
use crate::object::Object;
use crate::{
    Accelerator, Access, Device, Domain, Error, ErrorKind, ExposedMemory, Fabric, Memory,
    RegionDescriptor, Result,
};

/// How a peer names a region's first byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Grant {
    pub address: u64,
    pub key: u64,
}

impl Grant {
    /// # Safety
    ///
    /// `region` must be open.
    pub unsafe fn of(device: &Device, region: *mut fid_mr, start: usize) -> Self {
        // Without this mode, remote addresses are offsets into the region.
        let address = if device.has_mr_mode(FI_MR_VIRT_ADDR) { start as u64 } else { 0 };
        // SAFETY: passed on from the caller.
        Self { address, key: unsafe { fi_mr_key(region) } }
    }
}

/// One allocation's registration with one domain.
struct Region {
    /// Closed from the start if the provider has no use for one.
    raw: Object<fid_mr>,
    descriptor: usize,
    grant: Option<Grant>,
    /// Set where closing the region does not stop a peer's access that is under way.
    hold: Option<Hold>,
    is_vouched_idle: AtomicBool,
    domain: Arc<DomainCore>,
}

fn unsupported(cause: &'static str) -> Error {
    Error::new(ErrorKind::Unsupported, "fi_mr_regattr", cause)
}

fn interface_of(
    limits: &crate::DeviceAttributes,
    kind: MemoryKind,
) -> Result<(fi_hmem_iface, c_int)> {
    const ASK: &str = "find the device with Discovery::device_memory(true)";
    if kind.dmabuf.is_some() && !limits.dmabuf {
        return Err(unsupported("this device cannot register a dmabuf")
            .with_cure(format!("{ASK}, under libfabric 1.20 or later")));
    }
    let Some((runtime, ordinal)) = kind.accelerator else {
        // Providers copy what they take for host memory with the CPU.
        return match kind.cpu_accessible {
            true => Ok((fi_hmem_iface::FI_HMEM_SYSTEM, 0)),
            false => Err(Error::invalid("fi_mr_regattr", "the memory's runtime is not known")
                .with_cure("name it with ForeignMemory::accelerator")),
        };
    };
    if !limits.device_memory {
        return Err(
            unsupported("this device cannot register an accelerator's memory").with_cure(ASK)
        );
    }
    let interface = match runtime {
        Accelerator::Cuda => fi_hmem_iface::FI_HMEM_CUDA,
        Accelerator::Rocr => fi_hmem_iface::FI_HMEM_ROCR,
        Accelerator::LevelZero => fi_hmem_iface::FI_HMEM_ZE,
        Accelerator::Neuron => fi_hmem_iface::FI_HMEM_NEURON,
        Accelerator::SynapseAi => fi_hmem_iface::FI_HMEM_SYNAPSEAI,
        _ => return Err(unsupported("libfabric does not know that runtime")),
    };
    let ordinal = c_int::try_from(ordinal)
        .map_err(|_| Error::invalid("fi_mr_regattr", format!("there is no device {ordinal}")))?;
    Ok((interface, ordinal))
}

/// # Safety
///
/// The memory must be as `kind` says, and stay valid while the provider can reach it.
pub(crate) unsafe fn open_region(
    domain: &DomainCore,
    address: usize,
    len: usize,
    rights: u64,
    kind: MemoryKind,
) -> Result<Object<fid_mr>> {
    let (iface, ordinal) = interface_of(domain.device.attributes(), kind)?;
    let piece = iovec { iov_base: std::ptr::with_exposed_provenance_mut(address), iov_len: len };
    let dmabuf = kind.dmabuf.map(|(fd, offset)| {
        let base_addr = without_provenance_mut(address.wrapping_sub(offset as usize));
        fi_mr_dmabuf { fd, offset, len, base_addr }
    });
    let (mr_iov, flags) = match &dmabuf {
        Some(dmabuf) => (std::ptr::from_ref(dmabuf).cast(), FI_MR_DMABUF),
        None => (&raw const piece, 0),
    };
    let mut attributes =
        fi_mr_attr { mr_iov, iov_count: 1, access: rights, iface, ..fi_mr_attr::default() };
    attributes.device.cuda = ordinal;
    if !domain.device.has_mr_mode(FI_MR_PROV_KEY) {
        // Random, so that a stale or guessed key reaches nothing. The top bit is `ofi_rxm`'s own.
        let bits = (domain.device.info().domain().mr_key_size * 8).clamp(16, 63);
        attributes.requested_key = random_u64()? >> (64 - bits);
    }
    let _turn = domain.serial.lock();
    // SAFETY: the domain is open, the attributes are valid, and the caller vouches for the memory.
    let register =
        |region: &mut _| unsafe { fi_mr_regattr(domain.raw.as_ptr(), &attributes, flags, region) };
    Object::open("fi_mr_regattr", register).map_err(|error| match error.kind() {
        ErrorKind::Exhausted => error.with_cure(
            "raise the locked-memory limit (ulimit -l), or use huge pages: a NIC maps only so many",
        ),
        _ => error,
    })
}

fn rights_for(device: &Device, request: &RegisterRequest) -> Result<u64> {
    let RegisterRequest { access, kind, .. } = request;
    let has_rma = device.attributes().max_rma_size > 0;
    if access.contains(Access::REMOTE_ATOMIC) {
        return Err(unsupported("remote atomics are not supported on libfabric"));
    } else if access.contains(Access::LENDABLE) || access.contains(Access::ON_DEMAND) {
        return Err(unsupported("libfabric has neither memory windows nor on-demand paging"));
    } else if access.is_remote() && !has_rma {
        return Err(unsupported("this device has no RMA"));
    }
    let wanted = [
        (true, FI_SEND),
        (kind.writable, FI_RECV),
        (has_rma, FI_WRITE),
        (has_rma && kind.writable, FI_READ),
        (access.contains(Access::REMOTE_READ), FI_REMOTE_READ),
        (access.contains(Access::REMOTE_WRITE), FI_REMOTE_WRITE),
    ];
    Ok(wanted.iter().filter(|(wanted, _)| *wanted).map(|(_, right)| right).sum())
}

// SAFETY: `FI_REMOTE_WRITE` is given only when asked for, and the device is audited or vouched for.
// A failed registration leaves nothing behind.
unsafe impl Registrar for Domain {
    fn domain_id(&self) -> DomainId {
        self.0.id
    }

    unsafe fn register(&self, request: RegisterRequest) -> Result<Box<dyn Registration>> {
        let device = self.device();
        let rights = rights_for(device, &request)?;
        let RegisterRequest { address, len, access, kind, hold, .. } = request;
        let is_plain = kind.cpu_accessible && kind.accelerator.is_none() && kind.dmabuf.is_none();
        let software_places_data = device.kind() != Provider::Efa(Fabric::Direct);
        let mut region = Region {
            raw: Object::CLOSED,
            descriptor: 0,
            grant: None,
            hold: (access.is_remote() && software_places_data).then_some(hold),
            is_vouched_idle: AtomicBool::new(false),
            domain: self.0.clone(),
        };
        // Local memory gets no key at all where it needs none.
        if access.is_remote() || !is_plain || device.has_mr_mode(FI_MR_LOCAL) {
            // SAFETY: the caller vouches for the memory, and the region is open once made.
            unsafe {
                region.raw = open_region(&self.0, address, len, rights, kind)?;
                region.descriptor = fi_mr_desc(region.raw.as_ptr()).expose_provenance();
                region.grant = Some(Grant::of(device, region.raw.as_ptr(), address));
            }
        }
        Ok(Box::new(region))
    }
}

// SAFETY: closing the region refuses new accesses. Where one under way may go on, every endpoint
// that could be serving it takes a hold.
unsafe impl Registration for Region {
    fn local_key(&self) -> u64 {
        self.descriptor as u64
    }

    unsafe fn deregister(&mut self) -> Result<()> {
        let endpoints: Vec<_> = {
            let endpoints = self.domain.serial.lock();
            // SAFETY: this is the domain's turn, and no request names the region.
            unsafe { self.raw.close() }?;
            endpoints.iter().filter_map(Weak::upgrade).collect()
        };
        if let Some(hold) = self.hold.take().filter(|_| !*self.is_vouched_idle.get_mut()) {
            endpoints.iter().for_each(|holds| lock(holds).push(hold.clone()));
        }
        Ok(())
    }
}

impl Domain {
    /// What a peer needs to reach `memory` through this domain. Keys differ from NIC to NIC.
    pub fn describe<M: Memory>(&self, memory: &ExposedMemory<M>) -> Result<RegionDescriptor> {
        let region: &Region = memory.registration("describe", self.0.id)?;
        match region.grant.filter(|_| memory.access().is_remote()) {
            Some(grant) => Ok(RegionDescriptor::new(grant, memory.len(), memory.access())),
            None => Err(Error::invalid("describe", "the memory was registered for local use only")),
        }
    }

    /// Lets `memory` be revoked or freed without waiting for this domain's endpoints to close.
    ///
    /// Except on `efa-direct`, software places a peer's data, and checks the key only when a transfer
    /// starts. So deregistered memory is kept until every endpoint that was open then has closed.
    ///
    /// # Safety
    ///
    /// When the memory is revoked or dropped, no peer's write or read of it may be under way.
    pub unsafe fn assume_no_remote_access<M: Memory>(
        &self,
        memory: &ExposedMemory<M>,
    ) -> Result<()> {
        let region: &Region = memory.registration("assume_no_remote_access", self.0.id)?;
        region.is_vouched_idle.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// The region behind a pool, a buffer, exposed memory or a range. Null for local memory on a
    /// provider that needs none.
    pub fn raw_region(&self, memory: &impl Registered) -> Result<*mut fid_mr> {
        memory.registration("raw_region", self.0.id).map(|region: &Region| region.raw.as_ptr())
    }
}
