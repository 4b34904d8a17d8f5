# Runs as root with: the folder, the helper's SHA-256, its size, "reuse" or "replace", and $SSH_CONNECTION.
# It is sent as one line, without these comments, so every statement ends in a semicolon.
PATH=$PATH:/usr/sbin:/usr/bin:/sbin:/bin;
say() { printf "\nquorate:%s\n" "$1"; };
# Where a host has OpenSSL, that is five times as fast.
digest() { openssl dgst -sha256 -r <"$upload" 2>/dev/null || sha256sum <"$upload"; };
say root;
umask 077;
cd "$1" 2>/dev/null || { mkdir -p "$1" && cd "$1"; } || exit;
[ -O . ] || { echo "$1 does not belong to root" >&2; exit 1; };
helper=helper-$2;
if [ "$4" = replace ] || [ ! -x "$helper" ] || [ "$(wc -c <"$helper")" -ne "$3" ]; then
  chmod 700 . || exit;
  upload=upload-$$ packed=;
  trap "rm -f $upload" EXIT;
  trap exit HUP PIPE TERM;
  : >"$upload" && chmod 700 "$upload" || exit;
  [ -x "$upload" ] || { say noexec; exit 1; };
  # The answer is the size of the compressed helper, which follows; or the address, port and ticket of a host that has it.
  until [ -s "$upload" ] && [ "$(digest | cut -d " " -f 1)" = "$2" ]; do
    [ -z "$packed" ] || { echo "the helper arrived damaged" >&2; exit 1; };
    say send;
    read -r from port ticket || exit;
    if [ -z "$port" ]; then
      packed=$from;
      head -c "$packed" | gzip -d >"$upload" || exit;
    else
      # The limit keeps a host that never stops sending from filling this one's disk.
      export socket="/dev/tcp/$from/$port" ticket;
      timeout 1 bash -c ': <>"$socket"' 2>/dev/null &&
        timeout 20 bash -c 'exec <>"$socket" && printf "%s\n0\n" "$ticket" >&0 && ulimit -c 0 -f "$0" && exec cat' $(($3 / 1024 + 1)) >"$upload" 2>/dev/null;
    fi;
  done;
  chmod 700 "$upload" && mv -f "$upload" "$helper" || exit;
  # A recent upload may be another run at work.
  find . -maxdepth 1 -type f "(" -name "helper-*" ! -name "$helper" -o -name "upload-*" -mmin +10 ")" -delete;
fi;
say start;
cd /;
umask 022;
export SSH_CONNECTION="$5";
exec "$1/$helper" helper;
