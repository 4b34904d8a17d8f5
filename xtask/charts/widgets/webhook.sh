#!/bin/bash
# A mutating webhook that sets `spec.admitted`, and listens only once the scenario lets it.
export PATH=/usr/bin:/bin LC_ALL=C
until test -e /run/webhook-open; do sleep 0.2; done
folder=$(mktemp -d)
printf '%s' "$PAIR" >"$folder/pair.pem"
patch=$(printf '[{"op":"add","path":"/spec/admitted","value":true}]' | base64 -w0)
coproc SERVER { openssl s_server -quiet -accept 8443 -cert "$folder/pair.pem"; }
length=0
while read -r name value <&"${SERVER[0]}"; do
    case ${name,,} in
    content-length:) length=${value%$'\r'} ;;
    $'\r')
        request=
        if ((length > 0)); then read -r -N "$length" request <&"${SERVER[0]}"; fi
        [[ $request =~ \"uid\":\"([^\"]*) ]]
        verdict="\"uid\":\"${BASH_REMATCH[1]}\",\"allowed\":true,\"patchType\":\"JSONPatch\",\"patch\":\"$patch\""
        body="{\"apiVersion\":\"admission.k8s.io/v1\",\"kind\":\"AdmissionReview\",\"response\":{$verdict}}"
        printf 'HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %s\r\nConnection: close\r\n\r\n%s' \
            "${#body}" "$body" >&"${SERVER[1]}"
        length=0
        ;;
    esac
done
