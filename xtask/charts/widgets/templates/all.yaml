{{- $host := printf "widgets.%s.svc" .Release.Namespace }}
{{- $pair := genSelfSignedCert $host nil (list $host) 1 }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.lab.example}
spec:
  group: lab.example
  scope: Namespaced
  names: {kind: Widget, plural: widgets}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
---
apiVersion: v1
kind: Secret
metadata: {name: widgets}
stringData:
  PAIR: {{ print $pair.Cert $pair.Key | quote }}
  PASSWORD: {{ .Values.password | quote }}
---
apiVersion: v1
kind: Service
metadata: {name: widgets}
spec:
  selector: {app: widgets}
  ports: [{port: 443, targetPort: 8443}]
---
# With no readiness probe, it is rolled out well before it listens. It borrows the host's bash and openssl.
apiVersion: apps/v1
kind: Deployment
metadata: {name: widgets}
spec:
  strategy: {type: Recreate}
  selector: {matchLabels: {app: widgets}}
  template:
    metadata:
      labels: {app: widgets}
      annotations: {certificate: {{ $pair.Cert | sha256sum | quote }}}
    spec:
      terminationGracePeriodSeconds: 0
      volumes: [{name: host, hostPath: {path: /}}]
      containers:
        - name: webhook
          image: {{ .Values.image }}
          args: [chroot, /host, /bin/bash, -c, 'eval "$SCRIPT"']
          env: [{name: SCRIPT, value: {{ .Files.Get "webhook.sh" | replace "$" "$$" | quote }}}]
          envFrom: [{secretRef: {name: widgets}}]
          volumeMounts: [{name: host, mountPath: /host}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: widgets}
webhooks:
  - name: widgets.lab.example
    admissionReviewVersions: [v1]
    sideEffects: None
    clientConfig:
      service: {name: widgets, namespace: {{ .Release.Namespace }}}
      caBundle: {{ $pair.Cert | b64enc }}
    rules: [{apiGroups: [lab.example], apiVersions: [v1], resources: [widgets], operations: [CREATE]}]
---
apiVersion: v1
kind: Pod
metadata:
  name: gate
  annotations: {helm.sh/hook: post-install}
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 0
  volumes: [{name: run, hostPath: {path: /run}}]
  containers:
    - name: gate
      image: {{ .Values.image }}
      args: [sh, -c, "until test -e /host/gate-open; do /bin/busybox usleep 200000; done"]
      volumeMounts: [{name: run, mountPath: /host}]
