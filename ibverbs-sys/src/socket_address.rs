//! Converting the IP addresses that librdmacm takes and gives.

use std::net::{SocketAddr, SocketAddrV6};

use libc::{AF_INET, AF_INET6, sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage};

/// The C form of `address`.
pub fn to_c(address: SocketAddr) -> sockaddr_storage {
    // SAFETY: all three records are plain integers, and the storage can hold either of the others.
    unsafe {
        let mut storage: sockaddr_storage = std::mem::zeroed();
        match address {
            SocketAddr::V4(address) => {
                let c = &mut *(&raw mut storage).cast::<sockaddr_in>();
                (c.sin_family, c.sin_port) = (AF_INET as u16, address.port().to_be());
                c.sin_addr.s_addr = address.ip().to_bits().to_be();
            }
            SocketAddr::V6(address) => {
                let c = &mut *(&raw mut storage).cast::<sockaddr_in6>();
                (c.sin6_family, c.sin6_port) = (AF_INET6 as u16, address.port().to_be());
                (c.sin6_flowinfo, c.sin6_scope_id) = (address.flowinfo(), address.scope_id());
                c.sin6_addr.s6_addr = address.ip().octets();
            }
        }
        storage
    }
}

/// Reads an IPv4 or IPv6 address. Null and every other family give `None`.
///
/// # Safety
///
/// `address` must be null, or point to a whole address of the family that it states.
pub unsafe fn from_c(address: *const sockaddr) -> Option<SocketAddr> {
    if address.is_null() {
        return None;
    }
    // SAFETY: the family says how much there is to read.
    unsafe {
        match i32::from((*address).sa_family) {
            AF_INET => {
                let c = address.cast::<sockaddr_in>().read_unaligned();
                Some((c.sin_addr.s_addr.to_ne_bytes(), u16::from_be(c.sin_port)).into())
            }
            AF_INET6 => {
                let c = address.cast::<sockaddr_in6>().read_unaligned();
                let (ip, port) = (c.sin6_addr.s6_addr.into(), u16::from_be(c.sin6_port));
                Some(SocketAddrV6::new(ip, port, c.sin6_flowinfo, c.sin6_scope_id).into())
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_survive_the_round_trip_in_network_order() {
        for text in ["192.0.2.1:258", "[fe80::1%3]:258"] {
            let address = text.parse().unwrap();
            let storage = to_c(address);
            let pointer = (&raw const storage).cast::<sockaddr>();
            // SAFETY: the storage holds a whole address.
            unsafe {
                assert_eq!((&(*pointer).sa_data)[..2], [1, 2]);
                assert_eq!(from_c(pointer), Some(address));
            }
        }
    }
}
