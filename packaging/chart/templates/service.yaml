apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "vmfork.labels" . | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "vmfork.labels" . | nindent 4 }}
  ports:
    - name: api
      port: {{ .Values.service.port }}
      targetPort: api
