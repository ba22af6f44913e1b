{{- $image := required "Set image to one that you built from the Dockerfile." .Values.image -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "vmfork.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "vmfork.labels" . | nindent 6 }}
  # One host at a time moves its sandboxes to the others.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 1
  template:
    metadata:
      labels: {{- include "vmfork.labels" . | nindent 8 }}
    spec:
      # The server drains its host on SIGTERM.
      terminationGracePeriodSeconds: {{ .Values.drainSeconds | int }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      initContainers:
        # Guests' networks are routed through the pod's.
        - name: forwarding
          image: {{ $image | quote }}
          command: [sh, -c, "echo 1 > /proc/sys/net/ipv4/ip_forward"]
          securityContext:
            privileged: true
      containers:
        - name: vmfork
          image: {{ $image | quote }}
          args:
            - serve
            - --host=$(POD_IP)
            - --name=$(NODE_NAME)
            - {{ printf "--remote=%s" (required "Set remote to s3://bucket/prefix." .Values.remote) | quote }}
            {{- range .Values.args }}
            - {{ . | quote }}
            {{- end }}
          envFrom:
            - secretRef:
                name: {{ .Values.secret | quote }}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            {{- /* Without these the pod must not start: it would serve alone, or print a key into its log. */}}
            {{- range list "VMFORK_DATABASE" "VMFORK_API_KEY" }}
            - name: {{ . }}
              valueFrom:
                secretKeyRef:
                  name: {{ $.Values.secret | quote }}
                  key: {{ . }}
            {{- end }}
            {{- range $name, $value := .Values.env }}
            - name: {{ $name | quote }}
              value: {{ $value | quote }}
            {{- end }}
          ports:
            - name: api
              containerPort: 8420
            - name: peers
              containerPort: 8421
          # For the devices, the jailer, cgroups and network namespaces.
          securityContext:
            privileged: true
          resources: {{ toJson .Values.resources }}
          startupProbe:
            httpGet: {path: /health, port: api}
            periodSeconds: 2
            failureThreshold: 150
          # It fails while the host is cut off, and not while the database is down for all.
          readinessProbe:
            httpGet: {path: /health, port: api}
            periodSeconds: 5
            timeoutSeconds: 5
          # A restart costs sandboxes, so this asks only for the port.
          livenessProbe:
            tcpSocket: {port: api}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: store, mountPath: /var/lib/vmfork}
            - {name: shm, mountPath: /dev/shm}
            {{- range list "kvm" "userfaultfd" "fuse" "net/tun" }}
            - {name: {{ base . }}, mountPath: /dev/{{ . }}}
            {{- end }}
      volumes:
        - name: store
          hostPath: {path: {{ .Values.storePath | quote }}, type: DirectoryOrCreate}
        - name: shm
          emptyDir: {medium: Memory}
        {{- range list "kvm" "userfaultfd" "fuse" "net/tun" }}
        - name: {{ base . }}
          hostPath: {path: /dev/{{ . }}, type: CharDevice}
        {{- end }}
