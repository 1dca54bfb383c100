# The context is a folder with the static binary: `cargo xtask dist` makes one, and builds this.
FROM scratch
LABEL org.opencontainers.image.title="nodeport" \
      org.opencontainers.image.description="An eBPF NodePort dataplane for Kubernetes"
COPY nodeport /nodeport
ENTRYPOINT ["/nodeport"]
