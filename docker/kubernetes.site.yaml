# A site of a federation. Set the image, the site's NAME and the claim with its data. See docs/docker.md.
# The container `setup` makes /state/site, and waits until you have run `fedloom site join` in it, with `kubectl exec`.
# The site only dials out, so it has no Service.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: fedloom-site
spec:
  # The coordinator refuses a site that is served twice.
  replicas: 1
  serviceName: fedloom-site
  selector:
    matchLabels: {app.kubernetes.io/name: fedloom, app.kubernetes.io/component: site}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fedloom, app.kubernetes.io/component: site}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        # Or each start would open the keys in the volume to the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: setup
          image: example.org/team/fedloom:1
          env:
            - {name: NAME, value: va}
          command: [sh, -ec]
          args:
            - |
              [ -e /state/site/site.key ] || fedloom site init /state/site --name "$NAME"
              [ -e /state/site/address ] || cat /state/site/request.pem
              until [ -e /state/site/address ]; do sleep 1; done
          volumeMounts: &mounts
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
            - {name: data, mountPath: /data, readOnly: true}
            # Loader processes pass their batches through /dev/shm.
            - {name: shm, mountPath: /dev/shm}
          securityContext: &restricted
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      containers:
        - name: site
          image: example.org/team/fedloom:1
          args: [site, serve, /state/site, --metrics, "0.0.0.0:9464"]
          env:
            - {name: HOME, value: /tmp}
            - {name: FEDLOOM_STATE, value: /state/privacy}
            - {name: FEDLOOM_LOG_FORMAT, value: json}
          ports:
            - {name: metrics, containerPort: 9464}
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
          resources:
            requests: {cpu: "1", memory: 2Gi}
          volumeMounts: *mounts
          securityContext: *restricted
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
        - {name: data, persistentVolumeClaim: {claimName: site-data, readOnly: true}}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
