//! What the hosts, etcd and the API said.

pub mod adoption;
pub mod certificate;
pub mod containerd;
pub mod contents;
pub mod epochs;
pub mod etcd;
pub mod facts;
pub mod filter;
pub mod installation;
pub mod node;
pub mod objects;
pub mod observation;
pub mod pod;
pub mod redact;
pub mod releases;
pub mod standing;
pub mod system;
pub mod trust;
pub mod unfinished;
mod versions;

pub use self::adoption::*;
pub use self::certificate::*;
pub use self::contents::*;
pub use self::epochs::Epochs;
pub use self::etcd::*;
pub use self::facts::{Facts, InterfaceAddress, Route, ServiceState};
pub use self::filter::*;
pub use self::installation::{
    Disk, EtcdMember, Installation, KUBESPRAY_ETCD_ENV, KUBESPRAY_ETCD_SSL, KeyPair, Kubelet, Manifest, NamedFile,
    Pulling, Runner, Runtime, STOPPED_ETCD_MANIFEST, Volume,
};
pub use self::node::*;
pub use self::objects::{Budget, Event, Lease, Metadata, Node, Object, Pod, Workload};
pub use self::observation::*;
pub use self::pod::*;
pub use self::releases::*;
pub use self::standing::Standing;
pub use self::system::*;
pub use self::trust::Told;
pub use self::versions::KUBEADM_CONFIG;
