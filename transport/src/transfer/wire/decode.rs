//! Reading a peer's messages. What passes is within every limit that needs no state to check.

use verbs_core::provider::MAX_DESCRIPTOR_LEN;

use super::*;
use crate::fields::Fields;

type Parsed<T> = std::result::Result<T, Violation>;

const TOO_MUCH: Violation = Violation("a field that is beyond its limit");
const UNKNOWN: Violation = Violation("a code that this release does not know");

impl Message {
    /// From a frame without its length. Fields after the known ones are ignored, as a later
    /// release may add some.
    pub fn decode(frame: &[u8]) -> Parsed<Self> {
        let fields = &mut Fields(frame);
        Ok(match fields.u8()? {
            1 => Self::Hello(hello(fields)?),
            2 => Self::Refusal(complaint(fields)?),
            3 => Self::Verdict(flag(fields)?),
            kind @ 16..32 => Self::Call(fields.u32()?, call(kind, fields)?),
            kind @ 32..48 => Self::Reply(fields.u32()?, reply(kind, fields)?),
            48 => Self::Recall { grant: fields.u64()? },
            49 => Self::Released { grant: fields.u64()?, is_doubtful: flag(fields)? },
            50 => Self::Broken { path: fields.u32()? },
            51 => Self::Bye,
            _ => return Err(UNKNOWN),
        })
    }
}

fn at_most(limit: usize, bytes: &[u8]) -> Parsed<Vec<u8>> {
    if bytes.len() <= limit { Ok(bytes.to_vec()) } else { Err(TOO_MUCH) }
}

fn blob(fields: &mut Fields<'_>, limit: usize) -> Parsed<Vec<u8>> {
    at_most(limit, fields.blob()?)
}

fn text(fields: &mut Fields<'_>, limit: usize) -> Parsed<String> {
    String::from_utf8(blob(fields, limit)?).map_err(|_| Violation("text that is not UTF-8"))
}

fn code<T: Copy>(fields: &mut Fields<'_>, table: &[T]) -> Parsed<T> {
    table.get(usize::from(fields.u8()?)).copied().ok_or(UNKNOWN)
}

fn flag(fields: &mut Fields<'_>) -> Parsed<bool> {
    code(fields, &[false, true])
}

fn node(fields: &mut Fields<'_>) -> Parsed<Option<u32>> {
    fields.u32().map(|node| Some(node).filter(|node| *node != NO_NODE))
}

/// A list grows only as its items are read, so a false count reserves nothing.
fn list<T>(count: usize, limit: usize, mut item: impl FnMut() -> Parsed<T>) -> Parsed<Vec<T>> {
    if count <= limit { (0..count).map(|_| item()).collect() } else { Err(TOO_MUCH) }
}

fn complaint(fields: &mut Fields<'_>) -> Parsed<Complaint> {
    let kind = KINDS.get(usize::from(fields.u8()?)).copied().unwrap_or(KINDS[0]);
    Ok(Complaint { kind, text: printable(&text(fields, MAX_TEXT_LEN)?, MAX_TEXT_LEN) })
}

fn hello(fields: &mut Fields<'_>) -> Parsed<Hello> {
    let (versions, instance) = (fields.array()?, fields.u64()?);
    let credential = blob(fields, MAX_CREDENTIAL_LEN)?;
    let nics = list(fields.u8()?.into(), MAX_NICS, || {
        // A NIC of an unknown fabric keeps its place in the list, and is paired with nothing.
        let fabric = FABRICS.get(usize::from(fields.u8()?)).copied().unwrap_or(Fabric::Tcp);
        let (class, node) = (fields.u8()?, node(fields)?);
        let name = printable(&text(fields, MAX_NIC_NAME_LEN)?, MAX_NIC_NAME_LEN);
        Ok(NicInfo { fabric, class, node, name })
    })?;
    Ok(Hello { versions, instance, credential, nics })
}

fn call(kind: u8, fields: &mut Fields<'_>) -> Parsed<Call> {
    Ok(match kind {
        16 => {
            let (grant, fabric) = (fields.u64()?, code(fields, &FABRICS)?);
            let name = text(fields, MAX_NAME_LEN)?;
            let selector =
                if name.is_empty() { Selector::Id(fields.u64()?) } else { Selector::Name(name) };
            Call::Open { grant, fabric, selector }
        }
        17 => {
            let (path, nic) = (fields.u32()?, fields.u8()?);
            Call::Dial { path, nic, descriptor: blob(fields, MAX_DESCRIPTOR_LEN)? }
        }
        18 => Call::Hangup { path: fields.u32()?, nic: fields.u8()? },
        19 => {
            let (grant, offset) = (fields.u64()?, fields.u64()?);
            Call::Write { grant, offset, data: at_most(MAX_DATA_LEN, fields.0)? }
        }
        20 => match (fields.u64()?, fields.u64()?, fields.u32()?) {
            (.., len) if len as usize > MAX_DATA_LEN => return Err(TOO_MUCH),
            (grant, offset, len) => Call::Read { grant, offset, len },
        },
        21 => Call::Notify { grant: fields.u64()?, message: blob(fields, MAX_NOTIFICATION_LEN)? },
        22 => Call::Ping,
        _ => return Err(UNKNOWN),
    })
}

fn reply(kind: u8, fields: &mut Fields<'_>) -> Parsed<Reply> {
    Ok(match kind {
        32 => Reply::Done(at_most(MAX_DATA_LEN, fields.0)?),
        33 => Reply::Failed(complaint(fields)?),
        34 => {
            let (id, access) = (fields.u64()?, Access::from_remote_bits(fields.u8()? & 3));
            Reply::Opened(Opened { id, access, layout: layout(fields)? })
        }
        35 => {
            let descriptor = blob(fields, MAX_DESCRIPTOR_LEN)?;
            Reply::Answer { descriptor, probe: blob(fields, MAX_DESCRIPTOR_LEN)? }
        }
        36 => {
            let endings = [Ending::Open, Ending::Destroyed, Ending::Replaced];
            Reply::HungUp { is_nic_up: flag(fields)?, ending: code(fields, &endings)? }
        }
        37 => Reply::Pong { idle_millis: fields.u64()? },
        _ => return Err(UNKNOWN),
    })
}

fn layout(fields: &mut Fields<'_>) -> Parsed<Layout> {
    let (node, generation, part_len) = (node(fields)?, fields.u64()?, fields.u64()?);
    let extents = list(fields.u32()? as usize, MAX_EXTENTS, || Ok((fields.u64()?, fields.u64()?)))?;
    let parts = list(fields.u32()? as usize, MAX_FRAME_LEN, || {
        let (index, count) = (fields.u64()?, fields.u8()?.into());
        let keys = list(count, MAX_NICS, || blob(fields, MAX_DESCRIPTOR_LEN).map(Into::into))?;
        Ok(PartKeys { index, keys })
    })?;
    let total = extents.iter().try_fold(0u64, |total, &(offset, len): &(u64, u64)| {
        offset.checked_add(len).filter(|_| len > 0).and(total.checked_add(len))
    });
    if part_len == 0
        || total.is_none_or(|total| total == 0)
        || !parts.is_sorted_by(|a, b| a.index < b.index)
    {
        return Err(Violation("a segment whose layout is impossible"));
    }
    Ok(Layout { node, generation, part_len, extents, parts })
}
