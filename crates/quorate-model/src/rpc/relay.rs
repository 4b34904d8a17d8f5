//! The calls by which hosts pass programs and images on to each other.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::Destination;

/// A program or an image archive, as the operator has compressed it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Artifact {
    /// The same for every version.
    pub name: String,
    pub sha256: String,
    pub bytes: u64,
}

/// How many bytes of it the host has. All of them only if their digest is right.
#[derive(Serialize, Deserialize)]
pub struct MeasureSpool(pub Artifact);

/// Serves it at this address until the session ends, if the host has it.
#[derive(Serialize, Deserialize)]
pub struct OfferArtifact {
    pub artifact: Artifact,
    pub address: IpAddr,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Offer {
    pub port: u16,
    pub certificate: Vec<u8>,
    /// Whoever sends this gets the artifact.
    pub ticket: String,
}

/// Serves the helper's own file where SSH reaches the host. Without TLS, since a shell fetches it and it is no secret.
#[derive(Serialize, Deserialize)]
pub struct OfferHelper;

/// Fetches what the host lacks of it from another.
#[derive(Serialize, Deserialize)]
pub struct FetchArtifact {
    pub artifact: Artifact,
    pub from: IpAddr,
    pub offer: Offer,
}

#[derive(Serialize, Deserialize)]
pub struct UnpackArtifact {
    pub artifact: Artifact,
    pub to: Destination,
}

super::calls! {
    MeasureSpool => u64,
    OfferArtifact => Option<Offer>,
    OfferHelper => (SocketAddr, String),
    FetchArtifact => (),
    UnpackArtifact => (),
}
