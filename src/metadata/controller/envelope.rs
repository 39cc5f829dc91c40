//! Encodes operations, so that any shard of any node can forward them to the active controller.

use bytes::Bytes;

use super::*;
use crate::metadata::audit::Origin;
use crate::protocol::wire::*;

structs! {
    /// An encoded operation. `kind` is the operation's number in the table at the end of this file.
    Envelope { kind: u8, body: Bytes } + {
        /// The client that has asked for the operation, in whose name the audit trail records its changes.
        0 => origin: Option<Origin> [0..],
    }
}

/// An operation that can be sent to the controller. Nodes of other releases rely on its number and its version.
pub trait WireOperation: Operation {
    /// The number that identifies the operation in an [`Envelope`].
    const KIND: u8;
    /// The version in which the operation and its reply are encoded. For a Kafka request, this is a version of its API.
    const VERSION: i16;

    /// Encodes the operation.
    fn envelope(&self) -> Envelope {
        Envelope {
            kind: Self::KIND,
            body: encode(self, Self::VERSION),
            origin: None,
        }
    }

    /// Decodes the controller's reply to an operation of this type.
    fn read_reply(bytes: &Bytes) -> Result<Self::Reply, DecodeError> {
        Reader::new(bytes, Self::VERSION, true).bulk().value()
    }
}

/// An operation that a node sends by itself, or that changes nothing. Only such an operation may be sent without an
/// [`Origin`], because it then leaves no audit entry.
#[diagnostic::on_unimplemented(note = "forward a client's request with `RequestContext::call_controller`")]
pub trait InternalOperation: WireOperation {}

impl InternalOperation for AdvanceStoreGeneration {}
impl InternalOperation for CommitManifest {}
impl InternalOperation for CreateInternalTopic {}
impl InternalOperation for DescribeQuorumRequest {}
impl InternalOperation for FinishRemoteDeletion {}
impl InternalOperation for RecordChanges {}
impl InternalOperation for ReportReplicas {}
impl InternalOperation for ReserveProducerIds {}

impl Envelope {
    /// Decodes and runs the operation, and returns its encoded reply.
    pub fn decide(&self, proposal: &mut Proposal<'_>) -> Result<Bytes, DecodeError> {
        match &self.origin {
            Some(origin) => proposal.audited(origin, |proposal| self.decide_operation(proposal)),
            None => self.decide_operation(proposal),
        }
    }
}

fn encode(value: &impl Wire, version: i16) -> Bytes {
    let mut bytes = Vec::new();
    value.write(&mut Writer::new(&mut bytes, &mut Vec::new(), version, true));
    Bytes::from(bytes)
}

/// Decodes an operation, which may hold as many array elements as a client's request ([`MAX_ELEMENTS`]). Only
/// [`ReportReplicas`] may hold more, because a shard may report on all of its partitions at once.
fn decode<O: WireOperation>(bytes: &Bytes) -> Result<O, DecodeError> {
    let reader = Reader::new(bytes, O::VERSION, true);
    let mut reader = if O::KIND == ReportReplicas::KIND {
        reader.bulk()
    } else {
        reader
    };
    reader.value()
}

macro_rules! operations {
    ($($kind:literal => $operation:ty, version $version:literal;)*) => {
        $(impl WireOperation for $operation {
            const KIND: u8 = $kind;
            const VERSION: i16 = $version;
        })*

        impl Envelope {
            fn decide_operation(&self, proposal: &mut Proposal<'_>) -> Result<Bytes, DecodeError> {
                match self.kind {
                    $($kind => Ok(encode(&decode::<$operation>(&self.body)?.decide(proposal), $version)),)*
                    _ => Err(DecodeError::Unknown("kind of operation")),
                }
            }
        }
    };
}

operations! {
    0 => RegisterNode, version 0;
    1 => StopNode, version 0;
    2 => ReportReplicas, version 0;
    3 => ReserveProducerIds, version 0;
    4 => CreateInternalTopic, version 0;
    5 => CreateTopicsRequest, version 7;
    6 => DeleteTopicsRequest, version 6;
    7 => CreatePartitionsRequest, version 3;
    8 => AlterConfigsRequest, version 2;
    9 => IncrementalAlterConfigsRequest, version 1;
    10 => AlterPartitionReassignmentsRequest, version 1;
    11 => ElectLeadersRequest, version 2;
    12 => UnregisterBrokerRequest, version 0;
    13 => DescribeQuorumRequest, version 2;
    14 => CreateAclsRequest, version 3;
    15 => DeleteAclsRequest, version 3;
    16 => AlterClientQuotasRequest, version 1;
    17 => AlterUserScramCredentialsRequest, version 0;
    20 => CommitManifest, version 0;
    21 => FinishRemoteDeletion, version 0;
    22 => AdvanceStoreGeneration, version 0;
    30 => RestoreMetadataRequest, version 0;
    40 => RecordChanges, version 0;
}
