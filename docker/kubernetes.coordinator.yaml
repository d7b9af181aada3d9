# The coordinator of a federation. Set the image, and the ADDRESS by which sites reach the Service. See docs/docker.md.
# Run `fedloom federation add` and the like with `kubectl exec fedloom-coordinator-0`, on /state/federation.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: fedloom-coordinator
spec:
  # One process owns the folder and the queue.
  replicas: 1
  serviceName: fedloom-coordinator
  selector:
    matchLabels: {app.kubernetes.io/name: fedloom, app.kubernetes.io/component: coordinator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fedloom, app.kubernetes.io/component: coordinator}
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
            - {name: ADDRESS, value: "fedloom.example.org:50051"}
          command: [sh, -ec]
          args:
            - '[ -e /state/federation/federation.yaml ] || fedloom federation init /state/federation --address "$ADDRESS"'
          volumeMounts: &mounts
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
          securityContext: &restricted
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      containers:
        - name: coordinator
          image: example.org/team/fedloom:1
          args: [federation, serve, /state/federation, --metrics, "0.0.0.0:9464"]
          env:
            - {name: HOME, value: /tmp}
            - {name: FEDLOOM_STATE, value: /state/privacy}
            - {name: FEDLOOM_LOG_FORMAT, value: json}
          ports:
            - {name: grpc, containerPort: 50051}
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
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
---
# It must pass TCP through, since the coordinator checks each caller's certificate.
apiVersion: v1
kind: Service
metadata:
  name: fedloom-coordinator
spec:
  type: LoadBalancer
  selector: {app.kubernetes.io/name: fedloom, app.kubernetes.io/component: coordinator}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
