//! The runtime's image service, as the kubelet calls it. Its pulls use containerd's own logins, mirrors and proxy.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow};
use prost::Message;
use quorate_model::base::CONTAINERD_SOCKET;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::transport::Endpoint;
use tonic_prost::ProstCodec;

use crate::sys::state::HostState;

#[derive(Clone, PartialEq, Message)]
struct ImageSpec {
    #[prost(string, tag = "1")]
    image: String,
}

#[derive(Clone, PartialEq, Message)]
struct PullImageRequest {
    #[prost(message, optional, tag = "1")]
    image: Option<ImageSpec>,
}

#[derive(Clone, PartialEq, Message)]
struct Image {
    #[prost(string, repeated, tag = "2")]
    tags: Vec<String>,
    #[prost(string, repeated, tag = "3")]
    digests: Vec<String>,
    #[prost(bool, tag = "8")]
    pinned: bool,
}

#[derive(Clone, PartialEq, Message)]
struct ListImagesResponse {
    #[prost(message, repeated, tag = "1")]
    images: Vec<Image>,
}

async fn call<Q, A>(state: &HostState, path: &'static str, request: Q) -> Result<A>
where
    Q: Message + 'static,
    A: Message + Default + 'static,
{
    let endpoint = Endpoint::from_shared(format!("unix://{}", state.path(CONTAINERD_SOCKET).display()))?;
    let mut grpc = tonic::client::Grpc::new(endpoint.connect().await.context("containerd does not answer")?);
    grpc.ready().await?;
    let response = grpc.unary(tonic::Request::new(request), PathAndQuery::from_static(path), ProstCodec::default());
    response.await.map(tonic::Response::into_inner).map_err(|status| anyhow!("{}", status.message()))
}

/// Each name of an image, with whether the kubelet's garbage collection spares it.
pub async fn list(state: &HostState) -> Result<BTreeMap<String, bool>> {
    let listed: ListImagesResponse = call(state, "/runtime.v1.ImageService/ListImages", ()).await?;
    Ok(listed
        .images
        .into_iter()
        .flat_map(|image| image.tags.into_iter().chain(image.digests).map(move |name| (name, image.pinned)))
        .collect())
}

pub async fn pull(state: &HostState, reference: &str) -> Result<()> {
    let request = PullImageRequest { image: Some(ImageSpec { image: reference.to_owned() }) };
    call(state, "/runtime.v1.ImageService/PullImage", request).await
}
