apiVersion: v2
name: widgets
description: A CRD, a webhook that is slow to answer, and a hook that holds Helm in mid-install
version: 1.0.0
