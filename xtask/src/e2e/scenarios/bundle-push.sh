#!/bin/sh
# Takes the registry's address, the architecture, and the folder of image archives.
set -eu
ask() { curl -fsS "$@"; }
ask --retry 20 --retry-delay 1 --retry-connrefused "http://$1/v2/"

digest() { echo "sha256:$(sha256sum "$1" | cut -c1-64)"; }
fields() { printf '"mediaType":"application/vnd.%s","digest":"%s","size":%s' "$2" "$(digest "$1")" "$(stat -c %s "$1")"; }
blob() { ask -T "$1" "$(ask -X POST -o /dev/null -w '%header{location}' "$api/blobs/uploads/")&digest=$(digest "$1")"; }
put() { ask -X PUT -H "Content-Type: application/vnd.oci.image.$2.v1+json" --data-binary "@$1" "$api/manifests/$3"; }
manifest() {
  blob "$1"
  blob "$3"
  printf '{"schemaVersion":2,"mediaType":"application/vnd.oci.image.manifest.v1+json","config":{%s},"layers":[{%s}]}' \
    "$(fields "$1" "$2")" "$(fields "$3" "$4")" >manifest
}
entry() {
  manifest "$2" oci.image.config.v1+json layer.tar oci.image.layer.v1.tar
  put manifest manifest "$(digest manifest)"
  printf '{%s,"platform":{"os":"linux","architecture":"%s"}}' "$(fields manifest oci.image.manifest.v1+json)" "$1"
}

# As upstream's indexes do, each lists a processor that the host could run too.
case $2 in amd64) other=386 ;; *) other=arm ;; esac
echo "{\"os\":\"linux\",\"architecture\":\"$other\"}" >other.json
for archive in "$3"/*.tar; do
  tar -xf "$archive"
  image=$(sed -E 's,.*"RepoTags":\["[^/]*/([^"]*)".*,\1,' manifest.json)
  api=http://$1/v2/${image%:*}
  entries=$(entry "$other" other.json),$(entry "$2" config.json)
  printf '{"schemaVersion":2,"mediaType":"application/vnd.oci.image.index.v1+json","manifests":[%s]}' "$entries" >index
  put index index "${image#*:}"
  case $image in library/busybox*) busybox=docker.io/$image@$(digest index) ;; esac
done

mkdir -p sleeper/templates
echo '{"apiVersion":"v2","name":"sleeper","version":"1.0.0"}' >sleeper/Chart.yaml
cat >sleeper/templates/all.yaml <<YAML
apiVersion: apps/v1
kind: Deployment
metadata: {name: sleeper}
spec:
  selector:
    matchLabels: {app: sleeper}
  template:
    metadata:
      labels: {app: sleeper}
    spec:
      containers: [{name: sleeper, image: "$busybox", args: [sleep, inf]}]
YAML
tar -czf sleeper.tgz sleeper
api=http://$1/v2/charts/sleeper
manifest sleeper/Chart.yaml cncf.helm.config.v1+json sleeper.tgz cncf.helm.chart.content.v1.tar+gzip
put manifest manifest 1.0.0
